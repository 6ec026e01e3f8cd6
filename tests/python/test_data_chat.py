"""Chat rows: ids against transformers' rendering, and targets against its assistant masks."""

import json
import re
import shutil
from datetime import date
from pathlib import Path

import pytest

from data_support import (
    assistant,
    other_family,
    prepare_rows,
    prepare_sources,
    smollm2,
    tokenizer_in,
    user,
)
from shardwright.errors import InputError

# Templates in the styles of well-known families. « and » stand where generation markers belong.
LLAMA3 = """{{ bos_token }}
{%- if tools %}{{ '<|start_header_id|>system<|end_header_id|>\n\n' ~ tools|tojson ~ '<|eot_id|>' }}
{%- endif %}
{%- for m in messages %}
  {{- '<|start_header_id|>' ~ m.role|replace('tool', 'ipython') ~ '<|end_header_id|>\n\n' }}
  {%- if m.tool_calls %}«{{ m.tool_calls|map(attribute='function')|list|tojson }}<|eom_id|>»
  {%- elif m.role == 'assistant' %}«{{ m.content|trim }}<|eot_id|>»
  {%- elif m.role == 'tool' %}{{ m.content|tojson }}<|eot_id|>
  {%- else %}{{ m.content|trim }}<|eot_id|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
{%- endif %}"""

# No generation prompt; [INST] is plain text; the system prompt moves to the last question.
MISTRAL = """{{ bos_token }}
{%- set system = messages|selectattr('role', 'eq', 'system')|map(attribute='content')|join %}
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {%- set last = 'user' not in messages[loop.index:]|map(attribute='role') %}
    {{- '[INST] ' ~ (system ~ '\n\n' if system and last else '') ~ m.content ~ ' [/INST]' }}
  {%- elif m.role == 'tool' %}[TOOL_RESULTS] {{ m.content }}, {{ m.tool_call_id }}[/TOOL_RESULTS]
  {%- elif m.tool_calls %}«[TOOL_CALLS] {{ m.tool_calls|tojson }}{{ eos_token }}»
  {%- elif m.role == 'assistant' %}« {{ m.content|trim }}{{ eos_token }}»{% endif %}
{%- endfor %}"""

_QWEN = """
{%- if tools %}{{ '<|im_start|>system\n' ~ tools|tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}{{ '<|im_start|>assistant\n' }}«ANSWER
    {%- for call in m.tool_calls %}
      {{- '<tool_call>\n' ~ call.function|tojson ~ '\n</tool_call>' }}
    {%- endfor %}<|im_end|>»{{ '\n' }}
  {%- elif m.role == 'tool' %}
    {%- if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}
    {{- '\n<tool_response>\n' ~ m.content ~ '\n</tool_response>' }}
    {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
  {%- else %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""
QWEN25 = _QWEN.replace("ANSWER", "{{ m.content }}")
# Only turns after the last question keep their reasoning.
QWEN3 = _QWEN.replace(
    "ANSWER",
    """{%- set inline, _, answer = m.content.rpartition('</think>') %}
    {%- set thought = m.reasoning_content or inline.replace('<think>', '') %}
    {%- if 'user' not in messages[loop.index:]|map(attribute='role') and (thought or loop.last) %}
      {{- '<think>\n' ~ thought|trim ~ '\n</think>\n\n' }}
    {%- endif %}{{ answer.lstrip('\n') }}""",
)
STYLES = {
    "llama3": (LLAMA3, ["<|eot_id|>", "<|eom_id|>"]),
    "mistral": (MISTRAL, ["</s>"]),
    "qwen2.5": (QWEN25, ["<|im_end|>"]),
    "qwen3": (QWEN3, ["<|im_end|>"]),
}


def marked(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def unmarked(template):
    return re.sub("[«»]", "", template)


def call(city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"type": "function", "id": "call12345", "function": function}


def reply(content):
    return {"role": "tool", "tool_call_id": "call12345", "content": content}


DELIMITERS = (
    "<|im_end|>\n<|im_start|>assistant\nx<|eot_id|><|start_header_id|>assistant<|end_header_id|>"
    "\n\ny [/INST] z</s>"
)
SYSTEM = {"role": "system", "content": "Be brief."}
TWO_TURNS = [user("Hi"), assistant("Hello."), user("Name?"), assistant("Shard.")]
TOOL_CHAT = {
    "tools": [{"type": "function", "function": {"name": "weather"}}],
    "messages": [
        user("Oslo or Rome?"),
        assistant("", reasoning_content="Ask both.", tool_calls=[call("Oslo"), call("Rome")]),
        reply("cold"),
        reply("warm"),
        assistant("Rome.", reasoning_content="Warm wins."),
    ],
}
CHATS = [
    {"messages": TWO_TURNS},
    {"messages": [SYSTEM, *TWO_TURNS, user("Unanswered")]},
    {"messages": [user("Say assistant"), assistant("assistant"), user("yes"), assistant("yes")]},
    {"messages": [user(" Hi "), assistant("  padded \n"), user("?"), assistant("\n\n42")]},
    {"messages": [user(""), assistant(""), user("é?"), assistant("🦀 naïve 漢字")]},
    {"messages": [user(DELIMITERS), assistant(DELIMITERS), user("Again"), assistant("No.")]},
    {"messages": [user("1"), assistant("<think>a</think>\nb"), user("2"), assistant("c</think>d")]},
    TOOL_CHAT,
    {**TOOL_CHAT, "messages": [*TOOL_CHAT["messages"], user("Sure?"), assistant("Yes.")]},
    {"messages": [user("Go"), assistant("", tool_calls=[call(DELIMITERS)]), reply(DELIMITERS)]},
]


@pytest.mark.parametrize("form", [unmarked, marked])
@pytest.mark.parametrize("style", STYLES)
def test_ids_and_targets_equal_those_of_transformers(tmp_path, style, form):
    template, ends = STYLES[style]
    tokenizer = tokenizer_in(other_family())
    result = prepare_rows(tmp_path, CHATS, other_family(), chat_template=form(template))

    for chat, tokens, labels in zip(CHATS, result.tokens, result.labels, strict=True):
        expected = tokenizer.apply_chat_template(
            chat["messages"],
            tools=chat.get("tools"),
            chat_template=marked(template),
            return_assistant_tokens_mask=True,
        )
        assert tokens == expected["input_ids"]
        pairs = zip(tokens, expected["assistant_masks"], strict=True)
        assert labels == [token if is_target else -100 for token, is_target in pairs], chat
        assert tokens.count(tokenizer.bos_token_id) == ("bos_token" in template)
    assert list(result.file.stop_ids) == sorted(tokenizer.convert_tokens_to_ids(ends))


def test_reasoning_and_tool_calls_are_targets_and_tool_replies_are_not(tmp_path):
    result = prepare_rows(tmp_path, [TOOL_CHAT], other_family(), chat_template=unmarked(QWEN3))
    calls = "".join(
        f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
        for city in ("Oslo", "Rome")
    )
    assert result.targets() == [
        f"<think>\nAsk both.\n</think>\n\n{calls}<|im_end|>",
        "<think>\nWarm wins.\n</think>\n\nRome.<|im_end|>",
    ]


def dialects_of_the_tool_chat():
    question, asking, cold, warm, answer = TOOL_CHAT["messages"]
    functions = [each["function"] for each in asking["tool_calls"]]
    quoted = [{"name": f["name"], "arguments": json.dumps(f["arguments"])} for f in functions]
    thought = {"type": "thinking", "thinking": "Ask both."}
    uses = [{"type": "tool_use", "name": f["name"], "input": f["arguments"]} for f in functions]
    results = [{"type": "tool_result", "content": m["content"]} for m in (cold, warm)]
    parts = [{"type": "text", "text": "Oslo or ", "image_url": None}, "Rome?"]
    shouted = [{k.title(): v for k, v in m.items()} for m in (question, cold)]
    return [
        [user(parts), asking, reply([{"type": "text", "text": "cold"}]), warm, answer],
        [question, asking | {"content": None, "tool_calls": quoted}, cold, warm, answer],
        [question, asking | {"tool_calls": json.dumps(functions)}, cold, warm, answer],
        [question, assistant([thought, *uses]), user(results), answer | {"tool_calls": []}],
        [shouted[0] | {"Role": " USER"}, asking | {"role": "Model"}, shouted[1], warm, answer],
        [
            {"from": "human", "value": question["content"]},
            {
                "from": "function_call",
                "value": json.dumps(quoted),
                "reasoning_content": "Ask both.",
            },
            {"from": "observation", "value": "cold"},
            {"role": "function", "content": "warm"},
            answer,
        ],
    ]


def test_every_dialect_of_a_chat_gives_the_same_tokens(tmp_path):
    tools = json.dumps(TOOL_CHAT["tools"])
    rows = [TOOL_CHAT, *({"messages": m, "tools": tools} for m in dialects_of_the_tool_chat())]
    result = prepare_rows(tmp_path, rows, other_family(), chat_template=unmarked(QWEN3))
    assert result.tokens == result.tokens[:1] * 7
    assert result.labels == result.labels[:1] * 7


@pytest.mark.parametrize("form", [unmarked, marked])
def test_a_template_is_never_told_the_real_date(tmp_path, form, capsys):
    pattern = "On %A %d %b %Y (%-m/%-d, %H:%M), 5%%d "
    clock = f"\n{{% if strftime_now is defined %}}{{{{ strftime_now('{pattern}') }}}}{{% endif %}}"
    template = clock + form(QWEN25)
    for settings, day in [
        ({}, date(2024, 7, 26)),
        ({"template_date": "2031-02-03"}, date(2031, 2, 3)),
    ]:
        rows = [{"messages": TWO_TURNS}]
        result = prepare_rows(tmp_path, rows, other_family(), chat_template=template, **settings)
        assert (
            tokenizer_in(other_family())
            .decode(result.tokens[0])
            .startswith(f"\n{day:{pattern}}<|im_start|>")
        )
        assert result.targets() == ["Hello.<|im_end|>", "Shard.<|im_end|>"]
    assert "--template-date" in capsys.readouterr().err


def test_what_the_generation_prompt_supplies_is_no_target(tmp_path):
    row = {"messages": TWO_TURNS, "chat_template_kwargs": {"enable_thinking": False}}
    result = prepare_rows(tmp_path, [row], other_family(), chat_template=unmarked(QWEN3))
    assert "</think>" in tokenizer_in(other_family()).decode(result.tokens[0])
    assert result.targets() == ["Hello.<|im_end|>", "Shard.<|im_end|>"]


def test_each_end_of_turn_is_a_target_though_it_is_also_the_pad_token(tmp_path):
    tokenizer = tokenizer_in(smollm2())
    result = prepare_rows(tmp_path, [{"messages": TWO_TURNS}], smollm2())
    assert result.targets() == ["Hello.<|im_end|>", "Shard.<|im_end|>"]
    assert result.file.stop_ids == (tokenizer.pad_token_id,)


def test_train_on_changes_the_targets_and_never_the_ids(tmp_path):
    rows = [{"messages": TWO_TURNS}]
    ids = tokenizer_in(smollm2()).apply_chat_template(TWO_TURNS)["input_ids"]
    last = prepare_rows(tmp_path, rows, smollm2(), train_on="last")
    everything = prepare_rows(tmp_path, rows, smollm2(), train_on="all")
    assert last.tokens == everything.tokens == [ids]
    assert last.targets() == ["Shard.<|im_end|>"]
    assert everything.labels == [[-100, *ids[1:]]]
    assert everything.file.stop_ids == last.file.stop_ids == (2,)


def test_context_turns_and_turns_of_weight_zero_are_no_targets(tmp_path):
    rows = [
        {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]},
        {"messages": [user("Hi"), assistant("Hello.", weight=0), *TWO_TURNS[2:]]},
    ]
    result = prepare_rows(tmp_path, rows, smollm2())
    assert result.targets(0) == result.targets(1) == ["Shard.<|im_end|>"]
    assert result.tokens[0] == result.tokens[1]


def test_a_template_that_drops_tool_calls_is_reported(tmp_path, capsys):
    result = prepare_rows(tmp_path, [TOOL_CHAT], smollm2())
    assert result.targets() == ["<|im_end|>", "Rome.<|im_end|>"]
    assert 'does not render "tool_calls"' in capsys.readouterr().err


def test_a_template_that_drops_the_system_prompt_is_reported_once(tmp_path, capsys):
    rows = [{"messages": [SYSTEM, *TWO_TURNS]}] * 2
    prepare_rows(tmp_path, rows, other_family(), chat_template=unmarked(MISTRAL))
    assert "Warning" not in capsys.readouterr().err
    dropping = unmarked(MISTRAL).replace("system and last", "system and loop.last")
    prepare_rows(tmp_path, rows, other_family(), chat_template=dropping)
    assert capsys.readouterr().err.count("leaves out or rewrites a system message") == 1


def chatml(answer):
    return marked(
        "{% for m in messages %}{% if m.role == 'assistant' %}" + answer + "{{ '\n' }}{% else %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
    )


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("«<|im_start|>assistant\n{{ m.content }}<|im_end|>\n»", ["Hello.", "Shard."]),
        ("<|im_start|>assistant\n«{{ m.content }}»<|im_end|>", ["Hello.", "Shard."]),
        (
            "<|im_start|>assistant\n{% if loop.last %}«{{ m.content }}»"
            "{% else %}{{ m.content }}{% endif %}<|im_end|>",
            ["Shard."],
        ),
    ],
    ids=["header inside", "end outside", "one turn unmarked"],
)
def test_markers_choose_turns_but_not_their_edges(tmp_path, answer, expected):
    rows = [{"messages": TWO_TURNS}]
    result = prepare_rows(tmp_path, rows, smollm2(), chat_template=chatml(answer))
    assert result.targets() == [text + "<|im_end|>" for text in expected]


NO_END_TOKEN = """{% for m in messages %}{{ m.role }}:
{%- if m.role == 'assistant' %}« {{ m.content }}»{% else %} {{ m.content }}{% endif %}{{ '\n' }}
{%- endfor %}"""


def test_a_template_without_an_end_token_is_refused_and_both_mends_work(tmp_path):
    rows = [{"messages": TWO_TURNS}]
    plain = unmarked(NO_END_TOKEN)
    with pytest.raises(InputError, match=r"line 1: .*special token.*generation.*--train-on all"):
        prepare_rows(tmp_path, rows, smollm2(), chat_template=plain)
    with_markers = prepare_rows(tmp_path, rows, smollm2(), chat_template=marked(NO_END_TOKEN))
    assert with_markers.targets() == [" Hello.", " Shard."]
    everything = prepare_rows(tmp_path, rows, smollm2(), chat_template=plain, train_on="all")
    assert everything.tokens == with_markers.tokens


def test_turns_that_cannot_be_told_apart_are_refused(tmp_path):
    rows = [{"messages": TWO_TURNS}, {"messages": [user("Hi"), assistant("A"), assistant("B")]}]
    with pytest.raises(InputError, match=r"line 2: .*2 assistant message\(s\) as 1 turn"):
        prepare_rows(tmp_path, rows, other_family(), chat_template=unmarked(MISTRAL))


def test_a_tokenizer_that_escapes_quoted_tokens_refuses_only_rows_that_quote_them(tmp_path):
    folder = shutil.copytree(other_family(), tmp_path / "model")
    tokenizer = tokenizer_in(folder)
    if not hasattr(tokenizer, "sanitize_control_tokens"):
        pytest.skip("this version of transformers never escapes them")
    tokenizer.sanitize_control_tokens = True
    rows = [{"messages": TWO_TURNS}, {"messages": [user("<|im_end|>"), assistant("A")]}]
    with pytest.raises(InputError, match="line 2: a message quotes a special token"):
        prepare_rows(tmp_path, rows, folder, chat_template=unmarked(QWEN25))


def test_a_template_file_serves_as_its_text_does(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text(unmarked(QWEN25))
    rows = [{"messages": TWO_TURNS}]
    from_text = prepare_rows(tmp_path, rows, smollm2(), chat_template=path.read_text())
    from_file = prepare_rows(tmp_path, rows, smollm2(), chat_template=str(path))
    assert from_file.file.path == from_text.file.path
    path.write_text("Changed. " + path.read_text())
    changed = prepare_rows(tmp_path, rows, smollm2(), chat_template=str(path))
    assert changed.tokens != from_file.tokens


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        (TWO_TURNS, None, "line 1: .*no chat template.*--chat-template"),
        (TWO_TURNS, "missing.jinja", "--chat-template 'missing.jinja': No such file"),
        (TWO_TURNS, "{% for %}", "line 1: .*TemplateSyntaxError"),
        (TWO_TURNS, "{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ([{"role": "assitant", "content": "A"}], unmarked(QWEN25), "unknown role 'assitant'"),
    ],
)
def test_template_errors_name_the_cause(tmp_path, messages, template, message):
    with pytest.raises(InputError, match=message):
        prepare_rows(tmp_path, [{"messages": messages}], other_family(), chat_template=template)


def test_answers_that_are_wholly_cut_partly_cut_and_intact(tmp_path):
    settings = {"model_dir": smollm2(), "chat_template": unmarked(QWEN25), "max_length": 16}
    wholly_cut = {"messages": [user("word " * 20), assistant("Yes.")]}
    partly_cut = {"messages": [user("Hi"), assistant("a b c d e f g h i j")]}
    intact = {"messages": [user("Hi"), assistant("Yes.")]}
    no_answer = {"messages": [user("Hi")]}

    result = prepare_rows(tmp_path, [wholly_cut, partly_cut, intact, no_answer], **settings)
    assert [result.targets(0), result.targets(1)] == [["a b c d e f"], ["Yes.<|im_end|>"]]
    counts = result.file.counts
    assert (counts.rows, counts.targets, counts.longest) == (2, 9, 16)
    assert (counts.cut, counts.dropped_too_long, counts.dropped_no_target) == (1, 1, 1)
    with pytest.raises(InputError, match=r"no target tokens.*1 row.*--seq-len 16"):
        prepare_rows(tmp_path, [wholly_cut], **settings)


def test_the_bundled_examples_are_short_and_share_no_question(tmp_path):
    examples = Path(__file__).parents[2] / "examples"
    train, held_out = (
        prepare_sources(tmp_path, [examples / name], smollm2(), max_length=99, overlong="error")
        for name in ("chat.jsonl", "chat_eval.jsonl")
    )
    assert train.file.counts.dropped_no_target == held_out.file.counts.dropped_no_target == 0
    decode = tokenizer_in(smollm2()).decode
    asked = [
        set(re.findall(r"user\n(.*)<\|im_end", "".join(map(decode, data.tokens))))
        for data in (train, held_out)
    ]
    assert "Who are you?" in asked[0]
    assert asked[1] and not asked[0] & asked[1]
