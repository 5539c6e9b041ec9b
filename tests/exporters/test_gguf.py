"""llama.cpp and Ollama are the oracles. `.ci/run` installs conda-forge's builds."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import gguf
import httpx
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, trainers

import trainkit
from tests.experiment.test_finetune import tuning
from tests.exporters.readme import example
from tests.helpers import REPOSITORY, prose, wait_for
from tests.pretrained import FAMILIES, on_hub, write_chats
from tests.tasks.language.test_chat import chatting
from trainkit.exporters.gguf import check, file

TEXT = "the cat  sat on\n\na café naïve. "


def require(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("TRAINKIT_REQUIRE_RUNTIMES") else pytest.skip)(f"{program} is not on the PATH")


@pytest.fixture
def llama_cpp():
    require(check.SERVER)


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    """A client of a server on loopback, which has the model in `out` once that is exported."""
    require("ollama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = os.environ | {"OLLAMA_HOST": address, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    client = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=120)

    def is_up():
        with suppress(httpx.TransportError):
            return client.get("/").is_success

    def create():
        subprocess.run(["ollama", "create", "ours"], cwd="out", env=env, check=True, capture_output=True)
        return client

    with subprocess.Popen(["ollama", "serve"], env=env) as server:
        try:
            wait_for(is_up)
            yield create
        finally:
            server.terminate()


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
    expected = ours.sample("the ", tokens, temperature=0) + "\n\n"
    for _ in range(5):  # on a busy machine, its logging thread may drop or repeat a piece of the output
        written = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
        if written.decode(errors="replace") == expected:
            break
    assert written.decode(errors="replace") == expected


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


@pytest.mark.lengthy
@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe data.vocab_size=330"])
def test_ollama_counts_the_same_tokens_and_writes_the_same_text(llama_cpp, ollama, tiny, tokenizer):
    code = "def f(x):\n    if x > 1234:\n        return 'é日本語🙂'\n\n"
    Path("code.txt").write_text(f"{code}the end\n" * 60, "utf-8")
    keys = ["data.path=code.txt", *f"data.tokenizer={tokenizer}".split(), "model.context=96", "train.steps=80"]
    assert_same_ids_and_text(run := trainkit.train(tiny, keys), text=code)
    client, ours = ollama(), trainkit.load(run)
    for prompt in (code, code[: code.index("é")]):
        request = {"model": "ours", "prompt": prompt, "stream": False, "options": {"temperature": 0, "num_predict": 16}}
        answer = client.post("/api/generate", json=request).json()
        assert answer["prompt_eval_count"] == len(ours.tokenizer.encode(prompt))
        assert answer["response"].strip("\ufffd") == ours.sample(prompt, 16, temperature=0).strip("\ufffd")


@pytest.mark.lengthy
def test_ollama_chats_through_the_modelfiles_template(ollama, pretrained):
    write_chats(Path("chats.jsonl"))
    run = trainkit.train(chatting(pretrained("qwen3")), ["train.steps=60", "optim.lr=0.02"])
    trainkit.export(run, "out", format="gguf")
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "the cat 3"}]
    request = {"model": "ours", "messages": messages, "stream": False, "options": {"temperature": 0, "num_predict": 20}}
    answer, ours = ollama().post("/api/chat", json=request).json(), trainkit.load(run)
    assert answer["prompt_eval_count"] == len(ours.chat_ids(messages))
    assert answer["message"]["content"] == ours.chat(messages, 20, temperature=0)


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
