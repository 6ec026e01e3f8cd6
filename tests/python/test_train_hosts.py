"""Several commands on the loopback as the hosts of one job, started by hand and under Slurm."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from background import Training, free_endpoint, only_error, steps_logged, wait_until
from training import ROOT, assert_same_steps, command, metrics_of, random_rows, train, write_rows

HOST = socket.gethostname()


@pytest.fixture
def two_hosts(job):
    return job | dict(nnodes=2, nproc=1, rdzv_endpoint=free_endpoint(), steps=2, device="cpu")


def errors_of(first, second, status):
    with Training(**first, node_rank=0) as one, Training(**second, node_rank=1) as other:
        errors = {only_error(training.wait(status)) for training in (one, other)}
    assert len(errors) == 1, errors
    return errors.pop()


def test_hosts_that_share_a_cache_tokenize_once(two_hosts):
    write_rows(two_hosts["data"], random_rows(20, seed=7231))
    with Training(**two_hosts) as one, Training(**two_hosts) as other:
        printed = one.wait() + other.wait()
    assert printed.count("Tokenizing") == printed.count("2 shard(s)") == 1


def test_a_host_with_other_flags_or_files_is_named_on_all(two_hosts, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", random_rows(20, seed=1))
    changes = dict(data=other, micro_batch=1, replicas=2)
    error = errors_of(two_hosts | {"micro_batch": 2}, two_hosts | changes, status=2)
    assert error.startswith(f"{HOST} differs from {HOST} in ")
    for named in (" data", "micro-batch (1 against 2)", "replicas (2 against not set)"):
        assert named in error
    assert not two_hosts["out"].exists()


def test_a_folder_that_is_not_shared_is_refused(two_hosts, tmp_path):
    error = errors_of(two_hosts, two_hosts | {"out": tmp_path / "local"}, status=2)
    assert error.startswith(f"rank 1 on {HOST}: this rank does not see the files")


def test_each_host_must_see_the_checkpoint_to_start_from(job, two_hosts, tmp_path):
    train(**job | {"out": tmp_path / "earlier"}, steps=2, stop_after=1)
    first = two_hosts | {"resume_from": tmp_path / "earlier"}
    second = two_hosts | {"resume_from": tmp_path / "local"}
    assert errors_of(first, second, status=2).startswith(f"{HOST} has no folder {tmp_path}/local")
    (tmp_path / "local").mkdir()
    assert f"{tmp_path}/local" in errors_of(first, second, status=2)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ({"node_rank": 0}, "the hosts with --node-rank 1 did not come"),
        ({"node_rank": 1}, "nothing answered at 127.0.0.1"),
        ({}, "fewer than the 2 hosts of --nnodes came"),
    ],
)
def test_a_host_that_stays_alone_gives_up(two_hosts, flags, error):
    assert only_error(train(status=1, **two_hosts, **flags, timeout=1)).startswith(error)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"nnodes": "3:2"}, "a range such as 2:4"),
        ({"node_rank": 2}, "--node-rank must be below"),
        ({"rdzv_endpoint": "127.0.0.1:http"}, "give HOST:PORT"),
        ({"nnodes": "2:3", "replicas": 2}, "must fit each number of hosts"),
        ({"nnodes": 1, "nproc": None, "max_restarts": 1, "env": {"RANK": "0"}}, "to torchrun"),
    ],
)
def test_a_bad_flag_is_named(two_hosts, flags, named):
    assert named in only_error(train(status=2, **two_hosts | flags))


def test_a_signal_ends_the_wait_for_other_hosts(two_hosts):
    host, port = two_hosts["rdzv_endpoint"].split(":")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    with Training(**two_hosts) as training:
        training.wait_until(is_listening)
        training.process.terminate()
        assert "stopped while no rank was training" in training.wait(status=75)


def test_a_lost_store_prints_nothing_of_its_own(two_hosts, tmp_path):
    two_hosts |= dict(steps=10**6, dtype="fp32")
    line = command("train", **two_hosts, node_rank=1)  # not a fork, which has loaded torch already
    env = os.environ | {"SHARDWRIGHT_CACHE": str(tmp_path / "cache")}  # tokenizing loads it early
    with (
        Training(**two_hosts, node_rank=0) as first,
        subprocess.Popen(line, env=env, stderr=subprocess.PIPE, text=True) as second,
    ):
        first.wait_for_step(2)
        first.process.kill()
        printed = second.communicate()[1]
    assert second.returncode == 1, printed
    assert only_error(printed).startswith(f"lost {HOST}, which holds the rendezvous")
    assert "[c10d]" not in printed


def test_ranks_of_an_outer_torchrun_must_agree_too(job):
    address, port = free_endpoint().split(":")
    shared = dict(WORLD_SIZE="2", MASTER_ADDR=address, MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    envs = [shared | dict(RANK=rank, LOCAL_RANK=rank) for rank in "01"]
    job |= dict(steps=2, device="cpu")
    with Training(envs[0], **job) as first, Training(envs[1], **job, seed=1) as second:
        for rank in (first, second):
            assert 'differ in ["seed"]' in only_error(rank.wait(status=2))


def test_each_task_of_srun_can_be_a_rank_and_all_hear_the_first_cause(job):
    address, port = free_endpoint().split(":")
    step = dict(SLURM_STEP_NUM_TASKS="2", MASTER_ADDR=address, MASTER_PORT=port)
    envs = [step | dict(SLURM_PROCID=task, SLURM_LOCALID=task) for task in "01"]
    job |= dict(steps=10**6, device="cpu")
    with Training(envs[0], **job) as first, Training(envs[1], **job) as second:
        first.wait_for_step(2)
        second.rank(1).kill()
        for task in (first, second):
            assert only_error(task.wait(status=1)).startswith(f"rank 1 on {HOST} was killed")


# As Slurm's: a task on each node, which gets the signal of --signal, and the highest status.
SLURM = {
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        tasks=()
        for node in 0 1; do
          SLURM_NODEID=$node SLURM_PROCID=$node SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 "$@" &
          tasks+=($!)
        done
        echo "${tasks[@]}" > tasks
        highest=0
        for task in "${tasks[@]}"; do wait $task || highest=$(($? > highest ? $? : highest)); done
        exit $highest""",
    "scontrol": """
        if [[ $1 == show ]]; then printf '127.0.0.1\\nsecond\\n'; else echo "$@" >> asked; fi""",
    "shardwright": f'exec {sys.executable} -m shardwright "$@"',
}


def test_the_batch_script_requeues_a_run_that_slurm_stops(job, tmp_path):
    for name, script in SLURM.items():
        (tmp_path / name).write_text(f"#!{shutil.which('bash')}\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "77",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
        "MASTER_PORT": free_endpoint().split(":")[1],
    }
    job |= dict(steps=10**6, warmup_steps=0, device="cpu", timeout=120)
    batch = [ROOT / "examples/train.sbatch", *command(**job)[3:]]
    with subprocess.Popen(batch, env=env, cwd=tmp_path) as allocation:
        wait_until(lambda: steps_logged(job["out"]) >= 2 or allocation.poll() is not None)
        for task in (tmp_path / "tasks").read_text().split():
            os.kill(int(task), signal.SIGUSR1)
    assert allocation.returncode == 75

    last = steps_logged(job["out"]) + 2
    subprocess.run([*batch, "--stop-after", str(last)], env=env, cwd=tmp_path, check=True)
    assert (tmp_path / "asked").read_text() == "requeue 77\n"
    train(**job | {"out": tmp_path / "unbroken"}, nproc=2, stop_after=last)
    assert_same_steps(metrics_of(job["out"]), metrics_of(tmp_path / "unbroken"), tolerance=0)
