"""Prepares a run's data for its model."""

from dataclasses import dataclass

from shardwright.data import DataOptions, TokenFile, prepare
from shardwright.data.tokenizer import read_template
from shardwright.train.display import Display
from shardwright.train.model import Model, check_length
from shardwright.train.settings import Settings

_SHORTEST_DEFAULT, _LONGEST_DEFAULT = 128, 4096


@dataclass(frozen=True)
class Data:
    train: TokenFile
    evaluation: TokenFile | None
    seq_len: int


def prepare_data(settings: Settings, model: Model, display: Display) -> Data:
    positions = model.facts["max_positions"]
    limit = settings.seq_len or min(positions, _LONGEST_DEFAULT)
    check_length(model, limit)
    options = DataOptions(
        model_dir=model.folder,
        vocab_size=model.facts["vocab_size"],
        max_length=limit,
        chat_template=settings.chat_template,
        train_on=settings.train_on,
        overlong=settings.overlong,
    )
    tokens = prepare(settings.data or (), options)
    display.show_counts("--data", tokens.counts)
    evaluation = None
    if settings.eval_data:
        evaluation = prepare(settings.eval_data, options, flag="--eval-data")
        display.show_counts("--eval-data", evaluation.counts)
    if tokens.counts.longest > positions and not settings.rope_scaling:
        display.warn(f"rows are longer than the model's {positions} positions: see --rope-scaling")

    model.assets.add_stop_ids(list(tokens.stop_ids))
    if template := read_template(settings.chat_template):
        model.assets.set_chat_template(template)
    fitted = max(_SHORTEST_DEFAULT, 1 << (tokens.counts.longest - 1).bit_length())
    return Data(tokens, evaluation, settings.seq_len or min(limit, fitted))
