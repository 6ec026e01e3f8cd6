"""Each mistake with streams is reported once, its cure is not, and graphs behave as CUDA's do."""

import time

import pytest
import torch
from mistakes import raises, segfaults


def produce_and_consume(wait: bool, record: bool):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    side, x = torch.cuda.Stream(), torch.ones(1000, device="cuda")
    if wait:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        doubled = x * 2
    if record:
        x.record_stream(side)
    del x
    torch.zeros(1000, device="cuda")
    torch.cuda.synchronize()
    assert doubled.sum().item() == 2000


@pytest.mark.faults(1)
def test_missing_wait_stream_is_reported():
    produce_and_consume(wait=False, record=True)


@pytest.mark.faults(1)
def test_missing_record_stream_is_reported():
    produce_and_consume(wait=True, record=False)


def test_correct_use_is_not_reported():
    produce_and_consume(wait=True, record=True)


def test_interleaved_slices_are_not_reported():
    x = torch.zeros(8, 8, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x[:, :4].fill_(1)
    x[:, 4:].fill_(2)
    torch.cuda.synchronize()


def test_host_must_wait_for_pinned_copies():
    loss = torch.ones((), device="cuda").to("cpu", non_blocking=True)
    assert segfaults(loss.item)
    torch.cuda.current_stream().synchronize()
    assert loss.item() == 1
    batch = torch.ones(4096).pin_memory()
    batch.cuda(non_blocking=True)
    assert batch.sum() == 4096 and segfaults(batch.zero_)
    torch.cuda.current_stream().synchronize()
    batch.zero_()


def test_polling_ends_and_orders():
    with torch.cuda.stream(torch.cuda.Stream()):
        x, done = torch.ones(4, device="cuda"), torch.cuda.current_stream().record_event()
    assert not done.query()
    while not done.query():
        time.sleep(0.05)
    assert x.sum().item() == 4


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph


def test_graph_replays_a_training_step():
    def train(device, graphed):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(8, 8).to(device), torch.zeros(4, 8, device=device)

        def step():
            gradients = torch.autograd.grad(
                model(x).tanh().square().mean(), list(model.parameters())
            )
            with torch.no_grad():
                torch._foreach_add_(list(model.parameters()), gradients, alpha=-0.5)

        run = capture(step).replay if graphed else step
        for _ in range(3):
            x.copy_(torch.randn(4, 8))
            run()
        return model.weight.cpu()

    torch.testing.assert_close(train("cuda", True), train("cpu", False))


def test_graph_keeps_the_scalars_it_captured():
    x, step = torch.zeros(1, device="cuda"), torch.tensor(1.0)
    graph = capture(lambda: x.add_(step))
    step.fill_(100)
    assert x.item() == 0
    graph.replay()
    assert x.item() == 1


def fork(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)
    return side


@pytest.mark.faults(1)
def test_race_between_branches_of_a_graph_is_reported():
    def work():
        side = fork(x)
        x.mul_(2)
        torch.cuda.current_stream().wait_stream(side)

    x = torch.zeros(1, device="cuda")
    capture(work)


@pytest.mark.faults(1)
def test_graph_whose_input_was_freed_is_reported():
    x = torch.ones(8 << 20, device="cuda")
    graph = capture(x.zero_)
    del x
    torch.cuda.empty_cache()
    graph.replay()


@pytest.mark.faults(1)
def test_context_on_a_second_gpu_is_reported():
    torch.ones(1, device="cuda:0")
    torch.ones(1, device="cuda:1")


# A failed capture leaves torch's own state spoilt, so these come last.
def test_capture_refuses_an_unjoined_stream():
    x = torch.zeros(1, device="cuda")
    raises("unjoined", lambda: capture(lambda: fork(x)))


def test_capture_refuses_a_sync():
    x = torch.zeros(1, device="cuda")
    raises("previous error during capture", lambda: capture(x.item))
