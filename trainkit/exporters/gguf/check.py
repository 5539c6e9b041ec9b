"""Comparing a GGUF file with its model: always by reading it back, and in llama.cpp if that is installed."""

import math
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx
import torch
from torch import Tensor

from trainkit.base.errors import InputError, TrainkitError
from trainkit.data.text.tokenizer import Tokenizer
from trainkit.exporters.gguf.file import is_transposed, tensors, type_of
from trainkit.exporters.source import check_agreement
from trainkit.hub.stored import StoredModel
from trainkit.hub.weights import load_weights
from trainkit.models.families import meta_model

SERVER = "llama-server"
_TEXT = 'Once upon a time, the cat\'s 1,234 friends said:\n\n  "It is a café!" And then they all went home to sleep.'
_START_SECONDS = 600


def check_gguf(path: Path, model: StoredModel, dtype: str) -> tuple[str, float | None]:
    _read_back(path, model, dtype)
    if not shutil.which(SERVER):
        return (
            f"Its tensors were read back and compared. It was not run, since llama.cpp's {SERVER} is not on the PATH.",
            None,
        )
    tokenizer = model.tokenizer
    text = "".join(character for character in _TEXT if _is_known(tokenizer, character))
    ids, tolerance = model.prompting.ids(tokenizer, text), 0.2 if dtype.startswith("Q") else 0.05
    with torch.no_grad():
        expected = _rounded_model(model, dtype)(torch.tensor([ids[: model.config.longest - 1][:48]]))[0].softmax(-1)
    with _server(path) as client:
        found = (
            client.post("/tokenize", json={"content": text, "add_special": True}).raise_for_status().json()["tokens"]
        )
        if text and found != ids:
            raise TrainkitError(f"llama.cpp tokenizes {text!r} otherwise than the model does. Nothing was exported.")
        differences = [_difference(client, ids[: end + 1], expected[end]) for end in range(0, len(expected), 4)]
    what = "with the same token ids and the same rounded weights, next-token probabilities"
    return check_agreement("llama.cpp", what, max(differences), tolerance), max(differences)


def _read_back(path: Path, model: StoredModel, dtype: str) -> None:
    written = {one.name: one for one in gguf.GGUFReader(path).tensors}
    for name, tensor in tensors(model):
        found = torch.tensor(gguf.dequantize(written[name].data, written[name].tensor_type)).view_as(tensor)
        if not found.isfinite().all():
            raise InputError(f"{name} has values too large for 16 bits. Use --dtype bfloat16 or float32.")
        if not torch.equal(found, _rounded(tensor, type_of(name, tensor, dtype))):
            raise TrainkitError(
                f"The exported {name} differs from the model's, so nothing was exported. Check the disk."
            )


def _rounded(tensor: Tensor, kind: gguf.GGMLQuantizationType) -> Tensor:
    return torch.tensor(gguf.dequantize(gguf.quantize(tensor.contiguous().numpy(), kind), kind))


def _rounded_model(model: StoredModel, dtype: str) -> torch.nn.Module:
    """So that a mistake in the export stands out from the error of quantisation."""
    network = load_weights(model.weights, meta_model(model.config, model.shapes)).eval()
    for name, parameter in network.named_parameters():
        matrix = parameter.data.T if is_transposed(model.config, name, parameter) else parameter.data
        if ".wpe." not in name:
            matrix.copy_(
                _rounded(matrix, type_of("blk." if name.startswith(str(network.BLOCKS)) else "", matrix, dtype))
            )
    return network


def _is_known(tokenizer: Tokenizer, character: str) -> bool:
    try:
        return bool(tokenizer.encode(character))
    except InputError:
        return False


def _difference(client: httpx.Client, prompt: list[int], expected: Tensor) -> float:
    """The sampled token is forced to be whole text, since the server reports nothing for part of a character."""
    request = {"prompt": prompt, "n_predict": 1, "n_probs": 5, "temperature": 0, "grammar": "root ::= [ -~]+"}
    answer = client.post("/completion", json=request).raise_for_status().json()
    likeliest = answer["completion_probabilities"][0]["top_logprobs"]
    return max(abs(math.exp(one["logprob"]) - float(expected[one["id"]])) for one in likeliest)


@contextmanager
def _server(path: Path) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [SERVER, "--model", str(path), "--host", "127.0.0.1", "--port", str(port), "--ctx-size", "256"]
    command += ["--parallel", "1", "--chat-template", "chatml"]  # no chat is sent, so none needs to be understood
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=_START_SECONDS) as client,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while process.poll() is None and time.monotonic() < deadline and not _is_ready(client):
                time.sleep(0.05)
            yield client
        except (httpx.HTTPError, KeyError) as error:
            log.seek(0)
            cause = next((line.strip() for line in log if "error" in line.lower()), str(error))
            raise TrainkitError(
                f"{SERVER} cannot run the file ({cause}). Nothing was exported. Is it up to date?"
            ) from None
        finally:
            process.kill()


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
