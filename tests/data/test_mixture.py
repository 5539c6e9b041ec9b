import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainkit
from tests.helpers import copy_examples, prose
from tests.tasks.language.test_chat import chatting
from tests.tasks.language.test_replies import write
from tests.tasks.language.test_reward import rewarding
from trainkit.config.load import load_config
from trainkit.data.mixture import Mixture
from trainkit.experiment.build import new_experiment
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import list_runs
from trainkit.training.step import batch_of_step

MIXED = ["data.path=[input.txt,digits.txt]", "data.weights=1,3"]


@pytest.fixture(autouse=True)
def digits():
    Path("digits.txt").write_text("".join(str(number**2) for number in range(200)))


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 9)), min_size=2, max_size=5), st.integers(1, 9))
def test_shares_hold_at_every_step_and_each_source_has_whole_epochs(sources, batch):
    sizes, weights = map(list, zip(*sources, strict=True))
    weights[0] += 0.1
    mixture = Mixture(list("abcde")[: len(sizes)], sizes, sizes, weights)
    drawn, seen = Counter(), set()
    for step in range(40):
        indices, epochs = mixture.batch_indices(0, step, batch)
        assert len(indices) == batch
        for source, index, epoch in zip(*mixture.train_source(indices), epochs, strict=True):
            assert epoch == drawn[source] // sizes[source] and (source, index, epoch) not in seen
            seen.add((source, index, epoch))
            drawn[source] += 1
        for source, weight in enumerate(weights):
            assert abs(drawn[source] - (step + 1) * batch * weight / sum(weights)) < (len(sizes) if weight else 1)


def test_the_evaluation_subset_misses_no_source():
    mixture = Mixture(["large", "small"], [1, 1], [10**6, 40], None)
    assert np.bincount(mixture.val_source(mixture.val_subset(256))[0]).tolist() == [255, 32]


def test_batches_follow_the_weights_and_hold_no_held_out_text(tiny):
    experiment = new_experiment(load_config(tiny, MIXED))
    task, tokenizer = experiment.task, experiment.inputs.data.tokenizer
    texts = [text[: int(len(text) * 0.9)] for text in (prose(), Path("digits.txt").read_text())]
    for step in range(30):
        inputs, _ = task.train_batch(*(part.tolist() for part in batch_of_step(task, experiment.config, step)))
        rows = [tokenizer.decode(row) for row in inputs.tolist()]
        assert [sum(row in text for row in rows) for text in texts] == [1, 3]


@pytest.mark.parametrize("overrides", [[], ["model.kind=mlp"], ["data.tokenizer=bpe", "data.vocab_size=280"]])
def test_each_sources_loss_is_that_of_its_held_out_text_alone(tiny, cli, overrides):
    result = trainkit.train(tiny, [*MIXED, *overrides, "train.eval_examples=6", "train.metric=val_loss/digits"])
    alone = []
    for name in ("input", "digits"):
        text = Path(f"{name}.txt").read_text("utf-8")
        Path("end.txt").write_text(text[int(len(text) * 0.9) :], "utf-8")
        alone.append(cli("eval", "--data", "end.txt", "--json").json)
        assert result.figures[f"val_loss/{name}"] == pytest.approx(alone[-1]["val_loss"])
    pooled = np.average([own["val_loss"] for own in alone], weights=[own["val_tokens"] for own in alone])
    assert result.val_loss == pytest.approx(pooled)
    assert cli("eval", "--json").json["val_loss/digits"] == result.figures["val_loss/digits"]
    assert cli("eval", "--data", "digits.txt", "--json").json["split"] == "train"


def test_it_resumes_exactly_from_moved_files_or_its_own_copies(tiny, cli):
    unbroken = trainkit.train(tiny, MIXED)
    run = trainkit.train(tiny, MIXED, stop_at=4).run_dir
    assert "data.weights cannot change" in cli("resume", run, "data.weights=1,1", status=2).err
    Path("moved.txt").write_text(Path("digits.txt").read_text())
    Path("digits.txt").write_text("edited")
    advice = cli("resume", run, status=2).err.partition("own copy: ")[2]
    cli("resume", run, *shlex.split(advice), "--stop-at", 8)
    cli("resume", run, "data.path=[input.txt,moved.txt]", "--stop-at", 12)
    Path("moved.txt").unlink()
    assert trainkit.resume(run).weights_sha256 == unbroken.weights_sha256
    cli("reproduce", run)
    cli("verify", run)
    sizes = RunFolder(run).manifest["data"]
    assert (
        RunFolder(trainkit.refit(run).run_dir).manifest["data"]["train_tokens"]
        == sizes["train_tokens"] + sizes["val_tokens"]
    )


def test_runs_that_differ_in_their_weights_are_comparable(tiny, cli):
    for weights in ("1,0", "0,1"):
        trainkit.train(tiny, [*MIXED, f"data.weights={weights}"])
    for metric, best in [("val_loss/input", "[1.0,0.0]"), ("val_loss/digits", "[0.0,1.0]")]:
        table = cli("compare", "--metric", metric).out
        assert best in table.splitlines()[1] and "not comparable" not in table


def test_a_report_names_the_sources_and_gives_their_losses_and_the_models_sizes(tiny, cli):
    copy_examples("my_mlp.py")
    results = [
        trainkit.train(tiny, [*MIXED, f"model.mlp={mlp}", f"seed={seed}", "train.steps=2"])
        for mlp in ("null", "my_mlp.py:Experts")
        for seed in (0, 1)
    ]
    cli("compare", "--plot", "report.html")
    report = Path("report.html").read_text("utf-8")
    for words in ("digits.txt (", "model.mlp=built-in", "paired by seed"):
        assert words in report
    assert f"{np.mean([result.figures['val_loss/digits'] for result in results[:2]]):.4f}" in report
    assert f"{sum(p.numel() for p in trainkit.load(results[-1]).model.parameters()):,}" in report
    shown = cli("show", results[0].run_dir).out
    assert results[0].weights_sha256 in shown and f"digits {results[0].figures['val_loss/digits']:.3f}" in shown


def test_a_source_that_is_split_already_keeps_its_split(tiny):
    Path("web").mkdir()
    for name, words in [("train", 300), ("val", 40), ("test", 50)]:
        Path(f"web/{name}.txt").write_text(prose(words, words), "utf-8")
    experiment = new_experiment(load_config(tiny, ["data.path=[web,digits.txt]"]))
    web = experiment.inputs.data.corpora["web"]
    assert (len(web.train.tokens), len(web.val.tokens)) == (len(prose(300, 300)), len(prose(40, 40)))
    assert trainkit.resume(trainkit.train(tiny, ["data.path=[web,digits.txt]"], stop_at=2)).figures["val_loss/web"] > 0


def test_token_bins_mix(tiny):
    for name, low in [("a", 0), ("b", 10)]:
        Path(name).mkdir()
        (low + np.arange(400, dtype=np.uint16) % 10).tofile(f"{name}/tokens.bin")
    result = trainkit.train(tiny, ["data.kind=tokens", "data.path=[a/tokens.bin,b/tokens.bin]", "data.weights=1,0"])
    assert result.figures["val_loss/a"] < np.log(20) < result.figures["val_loss/b"]


def asked(numbers, reply):
    return [{"prompt": f"the cat {number}", "completion": reply(number)} for number in numbers]


def test_conversations_mix_and_a_copy_of_a_held_out_one_is_never_trained_on(pretrained, cli):
    write(asked(range(30), lambda n: f"sat {n}"), "a.jsonl")
    write(asked(range(15, 60), lambda n: f"sat {n}"), "b.jsonl")
    config = chatting(pretrained("llama"))
    overrides = ["data.path=[a.jsonl,b.jsonl]", "data.val_fraction=0.3", "data.weights=3,1", "train.eval_replies=99"]
    task = new_experiment(load_config(config, overrides)).task
    train, val = ({tuple(side.example(n)[0]) for n in range(len(side))} for side in (task.train, task.val))
    assert not train & val and task.train_size + task.val_size == 75
    assert len(task.prompts) == task.val_size
    for index, prompt in task.prompts.items():
        assert prompt.text.split()[-1] == prompt.reference.split()[-1]
        assert ("a.jsonl" in prompt.place) == (index < task.source_mixture.val_sizes[0])
    result = trainkit.resume(trainkit.train(config, overrides, stop_at=2))
    assert result.weights_sha256 == trainkit.train(config, overrides).weights_sha256
    held = [prompt.text.split()[-1] for prompt in task.prompts.values() if "b.jsonl" in prompt.place]
    write(asked(held, lambda n: f"sat {n}"), "held.jsonl")
    assert result.figures["val_loss/b"] == pytest.approx(cli("eval", "--data", "held.jsonl", "--json").json["val_loss"])


@pytest.mark.parametrize("objective", ["preference", "reward"])
def test_pairs_and_prompts_mix(pretrained, objective):
    base = pretrained("llama")
    config = rewarding(base) if objective == "reward" else chatting(base) | {"objective": objective}
    for name, numbers in [("a", range(20)), ("b", range(20, 40))]:
        write(
            ({"prompt": f"cat {n}", "chosen": "sat", "rejected": "ran", "wanted": "aeiou"} for n in numbers),
            f"{name}.jsonl",
        )
    result = trainkit.train(config, ["data.path=[a.jsonl,b.jsonl]"])
    assert result.val_loss == pytest.approx((result.figures["val_loss/a"] + result.figures["val_loss/b"]) / 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path=input.txt,digits.txt", "go in brackets"),
        ("data.weights=1,2", "needs several sources"),
        ("data.path=[input.txt,digits.txt] data.weights=1,2,3", "should be a list of 2"),
        ("data.path=[input.txt,digits.txt] data.weights=0,0", "are all 0"),
        ("data.path=[input.txt,digits.txt] data.weights=1,-1", "greater than or equal to 0"),
        ("data.path=[input.txt,digits.txt] data.names=a,../b", "letters, digits"),
        ("data.path=[input.txt,digits.txt] data.val_path=input.txt", "should be a list of 2"),
        ("data.path=[input.txt,digits.txt] model.context=200", "The validation split of digits"),
        ("data.path=[input.txt,digits.txt] federated=true", "a job does not mix"),
        ("data.path=[input.txt,./*.txt]", "both hold"),
        ("data.path=[input.txt,digit.txt]", "Did you mean digits.txt"),
        ("data.path={input.txt:1}", "with their shares in data.weights"),
        ("data.kind=images data.path=[a,b]", "does not mix"),
    ],
)
def test_bad_sources_are_refused(tiny, cli, overrides, message):
    assert message in cli("run", tiny, *overrides.split(), status=2).err
    assert not list_runs()
