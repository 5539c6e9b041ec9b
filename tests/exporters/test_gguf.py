"""llama.cpp is the oracle. `.ci/run` installs conda-forge's build."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, trainers

import trainkit
from tests.experiment.test_finetune import tuning
from tests.exporters.readme import example
from tests.helpers import REPOSITORY, prose
from tests.pretrained import FAMILIES, on_hub, write_chats
from tests.tasks.test_chat import chatting
from trainkit.exporters.gguf import check, file

TEXT = "the cat  sat on\n\na café naïve. "


@pytest.fixture
def llama_cpp():
    if not shutil.which(check.SERVER):
        (pytest.fail if os.environ.get("TRAINKIT_REQUIRE_RUNTIMES") else pytest.skip)("llama.cpp is not on the PATH")


def assert_same_ids_and_text(run, tokens=10, text=TEXT):
    report, ours = trainkit.export(run, "out", format="gguf"), trainkit.load(run)
    assert report["difference"] < 0.02
    with check._server(Path("out/model.gguf")) as client:
        ids = client.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
        assert ids == ours.prompting.ids(ours.tokenizer, text)
    options = [
        "--prompt",
        "the ",
        "--n-predict",
        str(tokens),
        "--temp",
        "0",
        "--no-conversation",
        "--no-display-prompt",
    ]
    command = ["llama-completion", "--model", "out/model.gguf", "--special", *options]
    for _ in range(5):  # on a busy machine its output may be cut short, and then lacks the two newlines at the end
        written = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
        if written.endswith(b"\n\n"):
            break
    assert written.decode(errors="replace") == ours.sample("the ", tokens, temperature=0) + "\n\n"


@pytest.mark.parametrize(
    "overrides",
    [
        "data.tokenizer=char",
        "data.tokenizer=byte model.kind=gpt2 model.bias=false",
        "data.tokenizer=bpe data.vocab_size=280 model.qk_norm=false",
    ],
)
def test_a_model_trained_here_has_the_same_ids_and_greedy_text(llama_cpp, tiny, overrides):
    assert_same_ids_and_text(trainkit.train(tiny, [*overrides.split(), "model.context=64", "train.steps=40"]))
    exec(example("out"), {})


@pytest.mark.parametrize("variant", FAMILIES)
def test_so_has_each_pretrained_family_with_its_adapters(llama_cpp, pretrained, variant):
    assert_same_ids_and_text(trainkit.train(tuning(pretrained(variant), lora={}), ["train.steps=30", "optim.lr=0.02"]))


def test_and_a_sentencepiece_tokenizer(llama_cpp, tiny):
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.train_from_iterator(
        prose().split(), trainers.BpeTrainer(vocab_size=60, special_tokens=["<unk>", "<s>", "</s>"])
    )
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    spec = json.loads(backend.to_str())
    spec["model"]["vocab"] |= {f"<0x{byte:02X}>": backend.get_vocab_size() + byte for byte in range(256)}
    Path("tokenizer.json").write_text(json.dumps(spec))
    assert_same_ids_and_text(
        trainkit.train(tiny, ["data.tokenizer=./tokenizer.json", "model.context=64", "train.steps=40"])
    )


@pytest.mark.parametrize(("dtype", "embedding"), [("q8_0", "Q8_0"), ("q4_0", "Q8_0")])
def test_a_quantised_chat_model_has_its_template_and_stops(llama_cpp, pretrained, cli, dtype, embedding):
    write_chats(Path("chats.jsonl"))
    ours = trainkit.load(trainkit.train(chatting(pretrained("llama"))))
    assert "In llama.cpp" in cli("export", "--format", "gguf", "--dtype", dtype, "--out", "out").out
    reader = gguf.GGUFReader("out/model.gguf")
    types = {one.name: one.tensor_type.name for one in reader.tensors}
    found = [types[f"{name}.weight"] for name in ("blk.0.attn_q", "token_embd", "blk.0.ffn_down")]
    assert found == [dtype.upper(), embedding, "F16"]  # the last has rows of 48
    assert reader.fields["tokenizer.chat_template"].contents() == ours.prompting.chat_template
    assert [reader.fields["tokenizer.ggml.eos_token_id"].contents()] == ours.prompting.stop_tokens
    modelfile = Path("out/Modelfile").read_text()
    assert 'PARAMETER stop "</s>"' in modelfile
    assert "<|system|>\n{{ .System }}</s>\n<|user|>\n" in modelfile


def test_a_file_that_disagrees_leaves_no_folder(llama_cpp, pretrained, monkeypatch):
    run, add_settings = trainkit.train(tuning(pretrained("llama"))), file._add_settings
    monkeypatch.setattr(
        file,
        "_add_settings",
        lambda writer, config, name: add_settings(writer, config.model_copy(update={"norm_eps": 9.0}), name),
    )
    with pytest.raises(trainkit.TrainkitError, match="probabilities differ"):
        trainkit.export(run, "out", format="gguf")
    assert not Path("out").exists()


def test_without_llama_cpp_it_says_that_the_file_was_not_run(tiny, monkeypatch):
    run = trainkit.train(tiny)
    monkeypatch.setenv("PATH", "")
    report = trainkit.export(run, "out", format="gguf")
    assert (report["difference"], "was not run" in report["check"]) == (None, True)
    with pytest.raises(trainkit.InputError, match="built-in language models"):
        trainkit.export(trainkit.train(tiny, ["model.kind=mlp", "train.steps=1"]), "other", format="gguf")


@pytest.mark.slow
@pytest.mark.parametrize("config", ["char_lm", "finetune"])
def test_the_example_configs_write_the_same_text_in_llama_cpp(llama_cpp, config):
    if config == "finetune":
        on_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert_same_ids_and_text(
        trainkit.train(REPOSITORY / f"configs/{config}.yaml"), 48, "the cat  sat on\n\na mat, 123. "
    )
