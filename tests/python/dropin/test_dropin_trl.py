"""TRL's trainers on two ranks of our engine, against the same trainers in one process."""

from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from test_dropin_clients import LLAMA, let_accelerate_shard_on_cpu, make, token_ids

import shardwright
from rank_pool import DEVICE, ON_STAND_IN, on_ranks, process_context

STEPS = 3
GLOBAL_BATCH = 4
GENERATIONS = 2
WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, LLAMA["vocab_size"]))]


class Case(NamedTuple):
    method: str
    lora: bool
    recompute: bool
    model: str


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    pytest.importorskip("trl")
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    make("LlamaForCausalLM", LLAMA | {"initializer_range": 0.3}).save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    return str(folder)


def rows_for(method):
    def texts(seed):
        rows = token_ids(seed, rows=STEPS * GLOBAL_BATCH)
        return ["".join(f" {WORDS[token]}" for token in row) for row in rows]

    answers = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[method]
    return {column: texts(seed) for seed, column in enumerate(["prompt", *answers])}


def sample_by_place_in_group(probabilities, num_samples):
    """Sampling that follows the weights, but not the rank that a group is on."""
    noise = torch.rand(GENERATIONS, len(WORDS), generator=torch.Generator().manual_seed(0))
    noise = noise.repeat(len(probabilities) // GENERATIONS, 1).to(probabilities.device)
    return (probabilities / -noise.log()).topk(num_samples).indices


def reward(completion_ids, **_):
    return [float(sum(tokens)) for tokens in completion_ids]


def train(case, folder, ranks):
    """The trainer, and the loss and gradient norm of each step."""
    import datasets
    import peft
    import trl

    if ON_STAND_IN:  # which cannot run Triton
        mock.patch("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False).start()
    settings, arguments = {}, {}
    if ranks > 1:
        settings |= dict(fsdp=True, fsdp_config={"version": 2})
    if case.method == "GRPO":
        settings |= dict(num_generations=GENERATIONS, max_completion_length=4, beta=0.1)
        settings |= dict(generation_kwargs={"min_new_tokens": 4})
        arguments |= dict(reward_funcs=reward)
    if case.lora:
        arguments["peft_config"] = peft.LoraConfig(
            task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False
        )
    config = getattr(trl, f"{case.method}Config")(
        folder,
        use_cpu=DEVICE == "cpu",
        # On CUDA it would fetch kernels from the hub, and spread a reference over all GPUs.
        model_init_kwargs=dict(use_kernels=False, device_map=None),
        bf16=False,
        max_steps=STEPS,
        per_device_train_batch_size=GLOBAL_BATCH // ranks,
        gradient_checkpointing=case.recompute,
        optim="sgd",  # Adam would hide an error of scale
        learning_rate=0.05,
        max_grad_norm=100,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    config._n_gpu = min(config.n_gpu, 1)  # or one process would take all GPUs
    torch.manual_seed(0)
    trainer = getattr(trl, f"{case.method}Trainer")(
        case.model,
        args=config,
        train_dataset=datasets.Dataset.from_dict(rows_for(case.method)),
        **arguments,
    )
    with mock.patch("torch.multinomial", sample_by_place_in_group):
        trainer.train()
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    return trainer, [entry[key] for entry in steps for key in ("loss", "grad_norm")]


def train_alone(case, folder):
    torch.set_num_threads(1)
    return train(case, folder, ranks=1)[1]


@pytest.fixture
def case(method, lora, recompute, model_folder):
    return Case(method, lora, recompute, model_folder)


@pytest.fixture
def expected(case, tmp_path):
    """In a process of its own, since accelerate's state is global."""
    with ProcessPoolExecutor(1, process_context()) as process:
        return process.submit(train_alone, case, tmp_path / "alone").result()


@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
@on_ranks(2, spoils=True)
def test_a_trainer_has_the_losses_and_gradient_norms_of_one_process(case, expected, tmp_path):
    if DEVICE == "cpu":
        let_accelerate_shard_on_cpu()
    shardwright.patch()
    trainer, figures = train(case, tmp_path / "sharded", dist.get_world_size())
    assert shardwright.is_sharded(trainer.model)
    assert len(expected) == 2 * STEPS and min(expected[1::2]) > 0.01
    assert figures == pytest.approx(expected, abs=1e-4, rel=0), (figures, expected)
