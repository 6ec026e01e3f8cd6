"""--sample-prompts, from a file to tokens."""

import json

import pytest

from data_support import assistant, smollm2, tokenizer_in, user
from shardwright.data import DataOptions
from shardwright.data.prompts import read_prompts
from shardwright.errors import InputError

TEXTS = ["Wer bist du, Jürgen?", "What is 2 + 2?"]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(path, as_chat=True):
    return read_prompts(path, DataOptions(smollm2(), 49152, 64), as_chat)


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("p.txt", "\r\n\r\n".join(TEXTS), "utf-8-sig"),
        ("p.csv", 'Prompt\n"' + '"\n"'.join(TEXTS) + '"\n', "utf-8-sig"),
        ("p.jsonl", lines({"messages": [user(t), assistant("No.")]} for t in TEXTS), "utf-8"),
        ("p.json", json.dumps([{"prompt": [user(text)]} for text in TEXTS]), "utf-8"),
    ],
)
def test_each_kind_of_file_gives_the_templates_own_prompt(tmp_path, name, content, encoding):
    (tmp_path / name).write_text(content, encoding)
    template = tokenizer_in(smollm2()).apply_chat_template
    prompts = read(tmp_path / name)
    assert prompts.texts == TEXTS
    assert prompts.ids == [
        template([user(t)], add_generation_prompt=True, return_dict=False) for t in TEXTS
    ]


def test_a_run_on_plain_text_continues_its_prompts(tmp_path):
    (tmp_path / "p.txt").write_text(TEXTS[0])
    assert read(tmp_path / "p.txt", as_chat=False).ids == [tokenizer_in(smollm2()).encode(TEXTS[0])]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "holds no prompt"),
        ([{"prompt": " "}], "line 1: this prompt is blank"),
        ([{"prompt": "a"}, {"frage": "b"}], "line 2: this row has no prompt"),
        ([{"prompt": "word " * 99}], "give from 1 to 63"),
        ([{"input_ids": [1, 49152]}], "no id below"),
    ],
)
def test_a_prompt_that_cannot_be_answered_is_named(tmp_path, rows, message):
    (tmp_path / "p.jsonl").write_text(lines(rows))
    with pytest.raises(InputError, match=message):
        read(tmp_path / "p.jsonl")


def test_a_table_without_prompts_is_told_their_names_and_not_those_of_training_data(tmp_path):
    (tmp_path / "p.csv").write_text("id,frage\n1,Wer?\n")
    with pytest.raises(InputError, match="Name the prompts' column one of input_ids"):
        read(tmp_path / "p.csv")
