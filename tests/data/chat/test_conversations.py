"""Instruction data in each of its layouts and file types."""

import csv
import gzip
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainkit
from tests.helpers import run_process
from tests.pretrained import TEMPLATE, oracle
from tests.tasks.language.test_chat import MESSAGES, chatting, taught
from trainkit.config.load import load_config
from trainkit.data.chat.conversations import RecordReader, Skipped
from trainkit.experiment.build import new_experiment

TURNS = [(f'Say "{n}", café', "the cat\n\nsat" * (n % 2), f"on, a mat {n}") for n in range(8)]
TOOL_TEMPLATE = "{% if tools %}{{ tools | tojson }}{% endif %}" + TEMPLATE.replace(
    "{{ eos_token }}", "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{{ eos_token }}"
)


def said(task, more):
    return f"{task}\n\n{more}" if more else task


def as_messages(task, more, reply):
    return [{"role": "user", "content": said(task, more)}, {"role": "assistant", "content": reply}]


LAYOUTS = {
    "messages": lambda *turn: {"messages": as_messages(*turn)},
    "sharegpt": lambda task, more, reply: {
        "conversations": [{"from": "human", "value": said(task, more)}, {"from": "gpt", "value": reply}]
    },
    "alpaca": lambda task, more, reply: {"instruction": task, "input": more, "output": reply},
    "completion": lambda task, more, reply: {"prompt": said(task, more), "completion": reply},
    "listed completion": lambda *turn: {"prompt": as_messages(*turn)[:1], "completion": as_messages(*turn)[1:]},
}


def write(name, records, **dialect):
    path = Path(name)
    lines = "".join(json.dumps(record) + "\n" for record in records)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, list(records[0]), **dialect)
            writer.writeheader()
            writer.writerows(records)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(lines.encode()))
    else:
        path.write_text(json.dumps(records, indent=2) if path.suffix == ".json" else lines)
    return name


def examples(base, path):
    task = new_experiment(load_config(chatting(base, path=path))).task
    return [
        [side.example(n)[part].tolist() for n in range(len(side)) for part in (0, 1)] for side in (task.train, task.val)
    ]


def test_every_layout_in_every_type_of_file_gives_the_same_examples(pretrained):
    base = pretrained("llama")
    expected = examples(base, write("plain.jsonl", [LAYOUTS["messages"](*turn) for turn in TURNS]))
    for layout, record in LAYOUTS.items():
        records = [record(*turn) for turn in TURNS]
        files = [write(f"data.{suffix}", records) for suffix in ("jsonl", "json", "jsonl.gz", "parquet", "csv")]
        table = Path(write("semicolons.csv", records, delimiter=";")).read_text("utf-8-sig")
        Path("titled.csv").write_text(f"sep=;\nRecipes, May;;\n\n{table}", "utf-8")
        for file in [*files, "semicolons.csv", "titled.csv"]:
            assert examples(base, file) == expected, (layout, file)


def test_the_layouts_give_the_same_weights(pretrained):
    base, hashes = pretrained("llama"), set()
    for record, suffix in zip(LAYOUTS.values(), ("jsonl", "json", "csv", "parquet", "jsonl"), strict=True):
        path = write(f"data.{suffix}", [record(*turn) for turn in TURNS])
        hashes.add(trainkit.train(chatting(base, path=path), ["train.sample_tokens=0"]).weights_sha256)
    assert len(hashes) == 1


def test_a_data_set_on_the_hub_is_read_by_its_files(pretrained, hub, cli):
    Path("set/data").mkdir(parents=True)
    records = [LAYOUTS["alpaca"](*turn) for turn in TURNS]
    write("set/data/train-0.parquet", records[:5])
    write("set/data/train-1.parquet", records[5:])
    write("set/data/test-0.parquet", records[:1])
    hub.add("datasets", "someone/recipes", Path("set"))
    Path("own.yaml").write_text(json.dumps(chatting(pretrained("llama"))))
    local = cli("prepare", "own.yaml", f"data.path={write('all.json', records)}", "--show=8", "--json").json

    def prepare(address):
        return run_process(
            "prepare",
            "own.yaml",
            f"data.path=hf://datasets/{address}",
            "--show=8",
            "--json",
            env=os.environ | hub.environment,
        )

    fetched = json.loads(prepare("someone/recipes/data/train-*.parquet").stdout)
    assert fetched == local
    assert sorted(hub.downloads) == ["data/train-0.parquet", "data/train-1.parquet"]
    refused = prepare("someone/recipes/*.json")
    assert refused.returncode == 2
    assert "data/train-0.parquet" in refused.stderr


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "dry"},
        {"role": "assistant", "content": "No."},
    ]


@pytest.mark.parametrize("arguments", [{"city": "Oslo"}, '{"city":"Oslo"}'])
def test_a_tool_call_is_taught_or_refused(pretrained, arguments):
    Path("own.jinja").write_text(TOOL_TEMPLATE)
    base = pretrained("llama")
    [(_, targets)] = taught(base, calling(arguments), "model.context=128", chat_template="own.jinja")
    assert targets == '{"name": "weather", "arguments": {"city": "Oslo"}}</s>No.</s>'
    with pytest.raises(trainkit.InputError, match=r"chats.jsonl:1.*does not render tool calls.*data.chat_template"):
        taught(base, calling(arguments))
    with pytest.raises(trainkit.InputError, match='does not render "tools"'):
        taught(base, json.dumps({"messages": MESSAGES, "tools": [{"name": "weather"}]}))


def test_a_reply_of_weight_0_is_only_context(pretrained):
    [(text, targets)] = taught(pretrained("llama"), [*MESSAGES[:2], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]])
    assert ("sat</s>" in text, targets) == (True, "slept</s>")
    with pytest.raises(trainkit.InputError, match="can only be 0 or 1"):
        taught(None, [*MESSAGES[:2], MESSAGES[2] | {"weight": 0.5}])


def test_all_that_is_left_out_is_counted_and_named(pretrained, capsys):
    records = [LAYOUTS["alpaca"](*turn) | {"source": "web"} for turn in TURNS]
    records += [
        {"instruction": "cat " * 200, "output": "sat"},
        {"instruction": "cat", "output": ""},
        {"messages": as_messages(" ", "", "sat")},
    ]
    task = new_experiment(load_config(chatting(pretrained("llama"), path=write("data.jsonl", records)))).task
    notes = capsys.readouterr().err
    assert task.train_size + task.val_size == len(TURNS)
    assert "Skipping 1 record with a prompt longer than model.context, 128 tokens (data.jsonl:9)" in notes
    assert "Skipping 1 record with an empty reply (data.jsonl:10)" in notes
    assert "Skipping 1 record with an empty prompt (data.jsonl:11)" in notes
    assert "not used: source" in notes


def test_the_end_of_a_turn_is_learnt_and_exported_when_it_is_not_the_eos(pretrained, cli):
    ((base := pretrained("qwen2")) / "chat_template.jinja").write_text(
        TEMPLATE.replace("{{ eos_token }}", "<|endoftext|>")
    )
    assert taught(base, MESSAGES)[0][1] == "sat<|endoftext|>slept<|endoftext|>"
    trainkit.train(chatting(base, val_path="chats.jsonl"))
    cli("export", "--out", "out")
    model, tokenizer = oracle("out")
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["</s>", "<|endoftext|>"]


def test_prepare_shows_examples_with_their_trained_tokens_marked(pretrained, cli):
    write("chats.jsonl", [{"prompt": f"the cat {n} \x1b[2J", "completion": "sat"} for n in range(5)])
    Path("own.yaml").write_text(json.dumps(chatting(pretrained("llama"))))
    shown = cli("prepare", "own.yaml", "--show", 3).out
    assert shown.count("<|assistant|>\n⟦sat</s>⟧") == 3
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.json", '[{"prompt": "a", "completion": "b"},', "data.json:1 is not valid JSON"),
        ("data.csv", 'prompt,completion\na,"b\nc,d\n', "data.csv:2 has a quote that is never closed"),
        ("data.csv", 'prompt,completion\na,"b" c\n', "data.csv:2 cannot be read"),
        ("data.csv", "prompt,completion\na,b, and c\n", "data.csv:2 has 3 cells"),
        ("data.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}', "set objective=preference"),
        ("data.jsonl", '{"text": "a"}', "set data.kind=text"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_fix(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(trainkit.InputError, match=message):
        examples(None, name)


@pytest.mark.parametrize(
    ("start", "prompt"),
    [
        ("\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: 2 + 2?\n\nAssistant: ", ["Hi", "Yes?", "2 + 2?"]),
        ("System: Be brief.\nUser: 2 + 2?\nAssistant: ", ["Be brief.", "2 + 2?"]),
        ("### Human: 2 + 2?\n### Assistant: ", ["2 + 2?"]),
        ("Add these.\n2 + 2\n", ["Add these.\n2 + 2"]),
        ("What is 2 + 2? ", ["What is 2 + 2?"]),
    ],
)
def test_two_transcripts_with_a_common_start_are_a_pair(start, prompt):
    pair = RecordReader({"chosen": f"{start}It is 4.", "rejected": f"{start}It is 40."}, "here").pair()
    said = [[message["content"] for message in side.messages] for side in pair]
    assert said == [[*prompt, "It is 4."], [*prompt, "It is 40."]]
    assert pair[0].untrained == frozenset(range(len(prompt))) and pair[0].messages[-2]["role"] == "user"


def test_transcripts_that_differ_in_a_question_are_skipped_and_unrelated_texts_are_refused():
    with pytest.raises(Skipped):
        RecordReader({"chosen": "Human: a\nAssistant: b", "rejected": "Human: c\nAssistant: b"}, "here").pair()
    with pytest.raises(trainkit.InputError, match="prompt, chosen and rejected"):
        RecordReader({"chosen": "Yes", "rejected": "No"}, "here").pair()
