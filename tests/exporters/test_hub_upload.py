import sys
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants, hf_api

import trainkit
from tests.helpers import table_text
from tests.hub_server import COMMIT

OUT = "hf://me/model"


@pytest.fixture(autouse=True)
def local_hub(hub, monkeypatch):
    """huggingface_hub reads its address when it is imported."""
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": hub.environment["HF_HUB_CACHE"],
        "HF_HUB_OFFLINE": False,
        "HF_TOKEN_PATH": "no-token",
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setenv("HF_TOKEN", "hf_of_the_test")


@pytest.fixture
def run(tiny):
    return trainkit.train(tiny, ["train.steps=1", "notes=for us only"]).run_dir


def uploaded(hub):
    return {name: body for name, body in hub.repositories["models", "me/model"].items() if name != ".gitattributes"}


def card(hub):
    _, header, text = uploaded(hub)["README.md"].decode().split("---\n", 2)
    return yaml.safe_load(header), text


def tuned(base, *keys):
    config = {"data": {"path": "input.txt"}, "model": {"pretrained": str(base), "context": 16}}
    return trainkit.train(config, ["train.steps=1", "train.batch=2", "train.sample_tokens=0", *keys]).run_dir


def test_it_makes_a_private_repository_with_the_export_in_one_commit(run, hub, cli):
    before = set(Path().rglob("*"))
    assert f"{hub.url}/me/model (private)" in cli("export", "--out", OUT).out
    assert set(Path().rglob("*")) == before
    assert hub.private == {"me/model"} and [commit["parentCommit"] for commit in hub.commits] == [COMMIT]
    local = trainkit.export(run, "out")
    assert sorted(uploaded(hub)) == local["files"]
    assert uploaded(hub)["model.safetensors"] == Path("out/model.safetensors").read_bytes()
    header, text = card(hub)
    assert not {"license", "base_model"} & header.keys() and "licence" not in text
    assert 'snapshot_download("me/model")' in text


def test_a_repository_with_files_is_replaced_only_on_request(run, hub, cli):
    hub.private.add("me/model")
    hub.repositories["models", "me/model"] = {"old.safetensors": b"old", ".gitattributes": b"kept"}
    assert "--replace" in cli("export", "--out", OUT, status=2).err
    assert "is private" in cli("export", "--out", OUT, "--replace", "--public", status=2).err
    report = trainkit.export(run, Path(OUT), replace=True)
    assert sorted(hub.repositories["models", "me/model"]) == [".gitattributes", *report["files"]]
    assert (report["out"], report["private"], len(hub.commits)) == (OUT, True, 1)
    hub.repositories["models", "me/model"]["a_run/mirror.json"] = b"{}"
    assert "mirrored runs" in cli("export", "--out", OUT, "--replace", status=2).err


def test_a_public_repository_is_written_only_on_request(run, hub, cli):
    hub.repositories["models", "me/model"] = {}
    assert "is public" in cli("export", "--out", OUT, "--replace", status=2).err
    assert not hub.commits
    for out in (OUT, "hf://me/new"):
        assert not cli("export", "--out", out, "--public", "--json").json["private"]
    assert len(hub.commits) == 2 and not hub.private


def test_a_failure_leaves_no_file_and_the_same_command_then_works(run, hub, cli):
    hub.failing = "/repos/create", 403
    assert "HF_TOKEN" in cli("export", "--out", OUT, status=2).err
    hub.failing = "/commit/", 412
    assert "Run the command again" in cli("export", "--out", OUT, status=1).err
    assert not uploaded(hub)
    hub.failing = None
    cli("export", "--out", OUT)
    assert "model.safetensors" in uploaded(hub)


def test_bad_requests_make_nothing(run, hub, cli, monkeypatch):
    for out in ("hf://me", "hf://me/model/folder", "hf://datasets/me", "hf://me:hunter2@me/model", "hf://me/a--b"):
        error = cli("export", "--out", out, status=2).err
        assert "hf://OWNER/NAME" in error and "hunter2" not in error
    assert "are for --out hf://" in cli("export", "--out", "out", "--public", status=2).err
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in cli("export", "--out", OUT, status=2).err
    assert not hub.repositories and not Path("out").exists()


@pytest.mark.lengthy
def test_the_card_has_the_licence_of_the_model_that_the_run_goes_back_to(tiny, hub, pretrained, cli):
    hub.add("models", "maker/base", folder := pretrained("llama"))
    hub.cards["maker/base"] = {"license": "other", "license_name": "research-only", "license_link": "LICENSE"}
    first = tuned("maker/base", "model.lora.rank=2")
    trainkit.export(first, "exported")
    link = "https://huggingface.co/maker/base/blob/main/LICENSE"
    expected = hub.cards["maker/base"] | {"base_model": "maker/base", "license_link": link}
    for run, adapter in ((first, True), (tuned(first), False), (tuned("exported"), False)):
        trainkit.export(run, OUT, replace=True, adapter=adapter)
        header, text = card(hub)
        assert expected.items() <= header.items() and "maker/base, has the licence research-only" in text
        assert not [name for name, body in uploaded(hub).items() if str(Path.cwd()).encode() in body]

    hub.failing = "maker/base/revision", 400
    assert "Cannot read the licence" in cli("export", first, "--out", OUT, "--replace", status=1).err
    local = tuned(folder, "model.lora.rank=2")
    assert "--adapter" in cli("export", local, "--out", OUT, "--replace", "--adapter", status=2).err
    assert "no known licence" in cli("export", local, "--out", OUT, "--replace").out
    assert not {"license", "base_model"} & card(hub)[0].keys() and "no known licence" in card(hub)[1]
    (folder / "README.md").write_text("---\nlicense: mit\n---\nA model\n")
    trainkit.export(local, OUT, replace=True)
    assert card(hub)[0]["license"] == "mit"


@pytest.mark.lengthy
@pytest.mark.parametrize("format", ["transformers", "gguf", "plain", "onnx", "litert", "pipeline"])
def test_no_file_holds_a_path_of_this_machine_or_a_note(run, hub, finetune, format):
    if format == "pipeline":
        run = finetune("bert", {"train.steps": 1}).run_dir
    elif format not in ("transformers", "gguf"):
        Path("plants.csv").write_text(table_text(), "utf-8")
        data = {"kind": "table", "path": "plants.csv", "label": "species"}
        config = {"data": data, "model": {"kind": "mlp"}, "notes": "for us only"}
        run = trainkit.train(config, ["train.steps=1", "mirror=backup"]).run_dir
    trainkit.export(run, OUT, format=format)
    private = (str(Path.cwd()), sys.prefix, str(Path(trainkit.__file__).parent), "for us only", "hf_of_the_test")
    assert not [(name, text) for name, body in uploaded(hub).items() for text in private if text.encode() in body]
