from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.helpers import REPOSITORY
from trainkit import InputError, load_yaml
from trainkit.config.load import load_config
from trainkit.config.yaml_text import dump_yaml


def written(text, name="a.yaml", encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return name


def refusal(text, *overrides):
    with pytest.raises(InputError) as error:
        load_config(written(text), overrides)
    return str(error.value)


@pytest.mark.parametrize("name", ["2024", "no", "1.10", "007", "3e-4", "2024-01-01", "on"])
def test_a_value_takes_the_type_of_its_key(name):
    text = f"name: {name}\noptim:\n  lr: 3e-4\nmodel:\n  dropout: 0\ntrain:\n  steps: 1e3\n  compile: no\n"
    config = load_config(written(text))
    assert (config.name, config.optim.lr, config.train.steps, config.train.compile) == (name, 0.0003, 1000, False)
    assert isinstance(config.model.dropout, float)
    assert load_config(written(dump_yaml(config.to_dict()), "saved.yaml")) == config


def test_overrides_take_the_type_of_their_key():
    overrides = ["optim.lr=0.00001", "optim.betas=[0.8, 0.9]", "notes=try #2: wider", "tags=a,b", "train.keep=all"]
    config = load_config(written(""), overrides)
    assert (config.optim.lr, config.optim.betas, config.train.keep) == (1e-5, (0.8, 0.9), "all")
    assert (config.notes, config.tags, config.name) == ("try #2: wider", ["a", "b"], "a")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=30), st.floats(1e-30, 1e9))
def test_a_saved_config_loads_back_equal(name, lr):
    config = load_config({"name": name, "optim": {"lr": lr}}).resolved(100)
    assert load_config(written(dump_yaml(config.to_dict()))) == config


def test_a_misspelt_key_is_refused_with_its_line_and_the_nearest_key():
    assert refusal("seed: 1\ntrain:\n  stpes: 3\n") == "a.yaml:3: unknown key train.stpes. Did you mean train.steps?"
    assert refusal("modle:\n  width: 3\n") == "a.yaml:1: unknown key modle. Did you mean model?"
    assert refusal("", "lr=1") == "override lr=1: unknown key lr. Did you mean optim.lr?"
    assert "unknown key train.stpes" in refusal("train:\n  stpes:\n")


def test_a_block_given_twice_is_refused_with_both_lines():
    assert refusal("train:\n  steps: 1\nseed: 1\ntrain:\n  batch: 2\n").startswith(
        "a.yaml:4: train is given twice, here and on line 1"
    )
    assert "given twice" in refusal("train:\n  steps: 1\ntrain.steps: 2\n")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.steps=1.5", "should be a whole number, not '1.5'"),
        ("train.steps=0", "greater than or equal to 1"),
        ("optim.lr=nan", "finite"),
        ("optim.lr=0,001", "should be a number"),
        ("optim.betas=0.9", "optim.betas needs more values"),
        ("model.kind=gpt3", "decoder, gpt2, mlp, tabular, ensemble, cnn"),
        ("model.heads=3", "does not divide model.width (128)"),
        ("model.heads=128", "even size"),
        ("model.bias=false", "belongs to kind gpt2"),
        ("model=big", "block of keys"),
        ("train.keep=none", "from 1, or all"),
        ("data.encoding=klingon", "an encoding that Python knows"),
        ("data.vocab_size=500", "is set by the tokenizer char"),
        ("device=gpu", "auto, cpu, mps, cuda"),
        ("optim.lr", "KEY=VALUE"),
    ],
)
def test_a_bad_value_is_refused_with_the_cause(override, words):
    message = refusal("", override)
    assert words in message
    assert override in message


def test_extends_merges_and_each_path_is_relative_to_its_own_place(tmp_path):
    written("name: base\ndata: {path: text.txt}\nmodel: {width: 64, layers: 2}\n", "base/base.yaml")
    child = written("extends: ../base/base.yaml\nmodel: {layers: 3}\n", "variants/deep.yaml")
    config = load_config(child, ["data.val_path=val.txt"])
    assert (config.name, config.model.width, config.model.layers) == ("deep", 64, 3)
    assert (config.data.path, config.data.val_path) == (str(tmp_path / "base/text.txt"), str(tmp_path / "val.txt"))


def test_a_circle_of_extends_is_refused():
    written("extends: a.yaml", "b.yaml")
    assert "a.yaml -> b.yaml -> a.yaml" in refusal("extends: b.yaml")


def test_a_new_value_drops_the_keys_that_belonged_to_the_old_one():
    file = written(
        f"data: {{path: 'https://example.org/a', sha256: {'a' * 64}}}\nmodel: {{qk_norm: no}}\ntrain: {{steps: 5}}"
    )
    config = load_config(file, ["data.path=mine.txt", "model.kind=gpt2", "train.epochs=2", "train.batch=10"])
    assert (config.data.sha256, config.model.qk_norm) == (None, None)
    assert config.resolved(train_examples=101).train.steps == 21


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding):
    text = "notes: café\ntrain:\n  steps: 5\nmodel:\n"
    assert load_config(written(text.replace("\n", "\r\n"), encoding=encoding)) == load_config(written(text))


def test_what_is_not_a_config_is_refused_quickly():
    laughs = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))
    assert "expands past" in refusal(laughs)
    assert "expands past" in refusal("a: &a [*a]")
    assert "levels deep" in refusal("a: " + "[" * 5000)
    assert "larger than a config may be" in refusal("#" * 2_000_000)
    assert "not supported" in refusal("a: !!python/object/apply:os.getcwd []")
    assert "a.yaml:2: invalid YAML" in refusal("train:\n\tsteps: 1")
    assert "`key: value`" in refusal("just words")


def test_load_yaml_gives_plain_typed_values():
    loaded = load_yaml(written("base: &b {lr: 3e-4, on_gpu: false}\nrun: {<<: *b, tag: '3e-4', sizes: [1, 2], x: }\n"))
    assert loaded["run"] == {"lr": 0.0003, "on_gpu": False, "tag": "3e-4", "sizes": [1, 2], "x": None}


@pytest.mark.parametrize("path", sorted((REPOSITORY / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_config_is_valid(path):
    assert load_config(path).name == path.stem


def test_a_job_can_be_switched_off_and_on(tmp_path):
    (tmp_path / "job.yaml").write_text("federated: {k: 2}")
    (tmp_path / "alone.yaml").write_text("extends: job.yaml\nfederated: false")
    assert load_config("alone.yaml").federated is load_config("job.yaml", ["federated=null"]).federated is None
    assert load_config("alone.yaml", ["federated=true"]).federated.k == 4
    assert load_config("alone.yaml", ["federated.k=3"]).federated.k == 3


@pytest.mark.parametrize(
    "override",
    ["model.layers=1025", "model.width=131072", "train.batch=2e7", "federated.volunteers=257", "model.lora.rank=5000"],
)
def test_a_keys_own_upper_limit_holds(override):
    with pytest.raises(InputError, match="less than or equal to"):
        load_config({}, [override])
