import json
from pathlib import Path

import pytest

import trainkit
from tests.pretrained import greedy, oracle
from tests.tasks.language.test_chat import chatting
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.experiment.inputs import new_inputs
from trainkit.inference.generate import Generator

SCORES = "def short(reply, limit):\n    return len(reply) <= limit\n\n\ndef broken(reply):\n    return 1 / 0\n"


def write(records, name="chats.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def slots(numbers):
    """A model can learn the first field, and not the second."""
    return [
        {"prompt": f"cat {n}", "completion": json.dumps({"a": "x", "b": int(n % 3 == 0)}), "limit": 18 * (n % 2)}
        for n in numbers
    ]


def test_a_run_reports_the_scores_of_the_replies_that_predict_gives(cli):
    write(slots(range(100, 130)))
    held_out = slots(range(200, 212))
    Path("scores.py").write_text(SCORES)
    keys = ["train.steps=60", "optim.lr=1e-2", "train.score=scores.py:short", "train.metric=val_json_fields"]
    result = trainkit.train(chatting(val_path=write(held_out, "val.jsonl")), keys)
    Path("scores.py").unlink()

    texts = [row["text"] for row in cli("predict", "val.jsonl", "--json").json["predictions"]]
    is_right = [text == record["completion"] for text, record in zip(texts, held_out, strict=True)]
    exact = sum(is_right) / 12
    assert 0 < exact < 1
    expected = {"val_exact_match": exact, "val_valid_json": 1, "val_json_fields": (1 + exact) / 2, "val_replies": 12}
    report = cli("eval", "--json").json
    for figures in (result.figures, report):
        assert {name: figures[name] for name in expected} == pytest.approx(expected)
        assert figures["val_short"] == 0.5
    assert report["intervals"] == result.intervals
    wrong = {f"val.jsonl:{line}" for line, right in enumerate(is_right, start=1) if not right}
    other = cli("eval", "--data", "val.jsonl", "train.score=null", "--json").json
    assert {Path(mistake["input"]).name for mistake in other["worst"]} == wrong
    assert f"Wrong replies: {len(wrong)} of 12." in cli("eval", "train.score=null").out


def test_scores_are_shown_before_and_after_and_each_model_generates_once(pretrained, cli, monkeypatch):
    calls = []
    complete = Generator.complete
    monkeypatch.setattr(Generator, "complete", lambda *given: calls.append(len(given[1])) or complete(*given))
    write(slots(range(40)))
    Path("run.yaml").write_text(json.dumps(chatting(pretrained("llama"), val_fraction=0.5)))
    shown = cli("run", "run.yaml", "train.eval_replies=5").out
    assert calls == [5, 5]
    assert "and 5 prompts:" in shown and "cover 5 of 20 prompts" in shown
    # Wilson's bound for none of the 5 replies, with Student's t for the 20 conversations
    assert "before, 95% intervals:" in shown and f"exact match 0.00% to {2.093**2 / (5 + 2.093**2):.1%}"[:-1] in shown


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def f(reply)", "own.py:1 is not valid Python"),
        ("def f(completions): ...", "needs a parameter called reply"),
        ("def f(reply, limt): ...", r"takes limt, and .*chats.jsonl:\d+ has no such field. Did you mean limit"),
        ("def f(reply):\n    return 1 / 0", r"raised ZeroDivisionError at own.py:2 .* to .*chats.jsonl:\d"),
        ("def f(reply): return None", "returned None"),
        ("def f(reply): return float('nan')", "returned nan"),
    ],
)
def test_a_function_that_cannot_score_is_explained(source, said):
    write(slots(range(10)))
    Path("own.py").write_text(source)
    with pytest.raises(trainkit.TrainkitError, match=said):
        trainkit.train(chatting(), ["train.score=own.py:f"])


def test_predict_takes_every_layout_and_gives_transformers_replies(pretrained, cli):
    base = pretrained("qwen3")
    user = [{"role": "user", "content": text} for text in ("the cat", "a log\n\nran", "sat")]
    earlier = [user[0], {"role": "assistant", "content": "and"}, user[2]]
    write(
        [
            {"instruction": "a log", "input": "ran"},
            {"prompt": ""},
            {"messages": [*earlier, {"role": "assistant", "content": "hidden"}]},
            {"conversations": [{"from": "human", "value": "the cat"}]},
            {"question": "the cat " * 200},
            {"prompt": "sat", "chosen": "a", "rejected": "b"},
        ]
    )
    Path("lines.txt").write_bytes("\ufeffthe cat\r\n\r\nsat".encode())
    Path("table.csv").write_text("id,Prompt\n1,the cat\n2,sat\n")
    cat, log, sat, later = (greedy(*oracle(base), messages, 6).strip() for messages in (*zip(user), earlier))

    def replies(name):
        done = cli("predict", base, name, "train.max_reply_tokens=6", "--json")
        return [row["text"] for row in done.json["predictions"]], done.err

    texts, notes = replies("chats.jsonl")
    assert texts == [log, "", later, cat, "", sat]
    assert "empty prompt (chats.jsonl:2)" in notes and "128 tokens (chats.jsonl:5)" in notes
    assert replies("lines.txt")[0] == replies("table.csv")[0] == [cat, sat]
    assert "should have the fields prompt" in cli("predict", base, write([{"query": "a"}]), status=2).err


def test_predict_continues_lines_with_a_model_of_plain_text(tiny):
    model = trainkit.load(trainkit.train(tiny))
    Path("lines.txt").write_text("the cat\n")
    assert model.predict("lines.txt", {"train.max_reply_tokens": 9})[0]["text"] == model.sample("the cat", 9, 0)


def with_room(base):
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    return base


def planned(base, *overrides):
    return new_inputs(load_config(chatting(base) | {"train": {"batch": 4}}, overrides)).config


@pytest.mark.parametrize("short", [0, 10])
def test_the_context_grows_to_the_longest_conversation(pretrained, capsys, short):
    base = with_room(pretrained("llama"))
    write([*slots(range(short)), *({"prompt": "¿" * 400, "completion": f"{n}"} for n in range(2))])
    assert planned(base).model.context == 1024
    assert "Skipping" not in capsys.readouterr().err


def test_the_context_stays_within_the_model_and_the_memory(pretrained, capsys, monkeypatch):
    base = with_room(pretrained("llama"))
    write([*slots(range(10)), {"prompt": "a", "completion": "¿" * 2000}])
    assert (planned(base).model.context, planned(base, "model.context=100").model.context) == (2048, 100)
    assert "Cutting 1 conversation short at model.context, 2,048" in capsys.readouterr().err
    monkeypatch.setattr("trainkit.base.devices.total_memory_bytes", lambda _: 40_000_000)
    assert (planned(base).model.context, planned(base).train.micro_batch) == (2048, 1)
    monkeypatch.setattr("trainkit.base.devices.total_memory_bytes", lambda _: 25_000_000)
    assert 512 <= planned(base).model.context < 2048


@pytest.mark.parametrize(("records", "steps"), [(40, 27), (2500, 563)])
def test_a_small_file_is_seen_three_times_and_a_large_one_once(pretrained, records, steps):
    write(slots(range(records)))
    assert planned(pretrained("llama")).train.steps == steps


def test_a_run_that_is_too_short_for_replies_has_them_only_if_it_needs_them(pretrained, monkeypatch, capsys):
    monkeypatch.setattr("trainkit.experiment.chat_defaults.START_COST", 0)  # as for a large model
    base = pretrained("llama")
    write(slots(range(600)))
    short, long = (planned(base, f"train.steps={steps}").train.eval_replies for steps in (2, 1000))
    assert (short, long, planned(base, "train.steps=2", "train.metric=chrf").train.eval_replies) == (0, 60, 60)
    assert "too short" in capsys.readouterr().err


def test_the_prompt_is_what_precedes_the_last_trained_reply():
    turns = [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d"), ("user", "e")]
    write([{"messages": [{"role": role, "content": text} for role, text in turns]}])
    task = new_experiment(load_config(chatting(val_path="chats.jsonl"))).task
    assert (task.prompts[0].text, task.prompts[0].reference) == ("c", "d")
    assert task.tokenizer.decode(task.prompt_ids(0)).endswith("User: c\nAssistant:")


@pytest.mark.lengthy
def test_a_sweep_of_short_trials_is_ranked_by_a_score(cli, monkeypatch):
    monkeypatch.setattr("trainkit.experiment.chat_defaults.START_COST", 0)
    write(slots(range(40)))
    Path("run.yaml").write_text(json.dumps(chatting()))
    found = cli("sweep", "run.yaml", "optim.lr=1e-6,1e-2", "train.steps=12", "--metric", "val_chrf", "--json").json
    assert [group["settings"]["optim.lr"] for group in found["groups"]] == [1e-2, 1e-6]
