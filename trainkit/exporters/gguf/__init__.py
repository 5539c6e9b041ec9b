"""One GGUF file, as llama.cpp and Ollama load it."""

from pathlib import Path

from trainkit.base.extras import require_extra
from trainkit.config.schema import Config
from trainkit.exporters.gguf.modelfile import modelfile
from trainkit.exporters.source import ExportFormat, Source, Written
from trainkit.models.families import family_of

FILE = "model.gguf"
_DTYPES = {"f16": "F16", "q8_0": "Q8_0", "q4_0": "Q4_0", "float16": "F16", "bfloat16": "BF16", "float32": "F32"}
_USAGE = f"""import subprocess

options = ["--prompt", "the ", "--n-predict", "8", "--temp", "0", "--no-conversation"]
subprocess.run(["llama-completion", "--model", f"{{folder}}/{FILE}", *options], stdin=subprocess.DEVNULL, check=True)"""
_NOTES = f"`llama-server --model {FILE}` serves it. For Ollama, run `ollama create NAME` in this folder."


def _write(source: Source, folder: Path) -> Written:
    require_extra("gguf", "A GGUF export")
    from trainkit.exporters.gguf.check import check_gguf
    from trainkit.exporters.gguf.file import write_gguf

    write_gguf(folder / FILE, source.model, _DTYPES[source.dtype], source.config.name)
    (folder / "Modelfile").write_bytes(modelfile(FILE, source.model).encode())
    return Written(_USAGE, _NOTES, *check_gguf(folder / FILE, source.model, _DTYPES[source.dtype]))


def _refusal(config: Config) -> str | None:
    if family_of(config).hugging_face:
        return None
    if config.has_own_model:
        return "llama.cpp cannot run a model or a part of your own. Leave out --format, for an export with your code."
    return (
        "A GGUF export is for the built-in language models: GPT-2, Llama and Qwen. Convert another with llama.cpp's "
        "script, after a plain `export`. For a classifier or a regressor, use --format onnx."
    )


FORMAT = ExportFormat(
    _write, _refusal, dtypes=tuple(_DTYPES), card_header=lambda _: {"pipeline_tag": "text-generation"}
)
