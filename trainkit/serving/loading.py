"""Opens the model that a head serves. A built-in transformer's weights are loaded lazily, layer by layer."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from trainkit.base import files, units
from trainkit.base.devices import DTYPES, pick_device
from trainkit.base.errors import InputError
from trainkit.config.load import load_config
from trainkit.config.model import ModelConfig
from trainkit.data.text.prompting import Prompting
from trainkit.data.text.tokenizer import Tokenizer
from trainkit.experiment.load import load, revision_of
from trainkit.experiment.plain_export import read_plain_export
from trainkit.experiment.pretrained import network_of, open_model, stored_in
from trainkit.experiment.reopen import check_applies, open_if_run
from trainkit.hub.stored import StoredModel
from trainkit.hub.weights import Weights
from trainkit.inference import quantize
from trainkit.models.families import family_of
from trainkit.runs.checkpoint import OPTIMIZER, Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike
from trainkit.runs.lock import is_locked, locked
from trainkit.serving.cluster.placement import Sizes
from trainkit.serving.stage import ModelSpec
from trainkit.tasks.supervised import Predictor
from trainkit.tasks.transcribe import Transcriber

DEFAULT_CONTEXT = 8192  # tokens: the most that --context defaults to, and the KV cache's default size
PINNED = f"{files.UNFINISHED}served-"


@dataclass(frozen=True)
class Options:
    memory: int  # bytes that the head may use
    checkpoint: str = "default"
    device: str = "auto"
    dtype: str = "float32"
    context: int | None = None
    cache_tokens: int | None = None
    max_requests: int = 32
    workers: int = 0  # to wait for
    timeout: float = 10.0  # seconds of a worker's silence
    runs: Path | None = None
    trust_code: bool = False
    quantize: str | None = None
    batch: bool = False


@dataclass(frozen=True)
class LayeredModel:
    """A built-in transformer, whose layers can be placed on any node. Its weights stay in their files until needed."""

    spec: ModelSpec
    weights: Weights
    sizes: Sizes
    device: torch.device
    identity: str


@dataclass(frozen=True)
class TextGenerator:
    """A language model."""

    name: str
    tokenizer: Tokenizer
    prompting: Prompting
    context: int
    slides: bool  # a model trained here slides its window past its context length, as `sample` does
    cache_tokens: int
    network: LayeredModel | nn.Module


Served = TextGenerator | Predictor | Transcriber


@contextmanager
def opened(name: str | None, options: Options) -> Iterator[Served]:
    if options.dtype not in DTYPES:
        raise InputError(f"--dtype should be one of {', '.join(DTYPES)}, not {options.dtype}.")
    if options.quantize not in (None, *quantize.KINDS):
        raise InputError(f"--quantize should be {' or '.join(quantize.KINDS)}, not {options.quantize}.")
    run, place = open_if_run(name, options.runs, options.trust_code, "serve model"), name or ""
    if run and family_of(load_config(run.config)).splits_into_layers:
        with ExitStack() as stack:
            stored = run.store.read(options.checkpoint, lambda one: stored_in(run, _pinned(run, one, stack)))
            yield _layered(run.id, stored, options)
    elif run or read_plain_export(Path(place).expanduser()):
        yield _unsplit(run.path if run else place, options)
    else:
        stored = open_model(place, revision_of(options.checkpoint), options.runs)
        shown = Path(stored.name).name if stored.revision is None else stored.name
        if family_of(stored.config).splits_into_layers:
            yield _layered(shown, stored, options)
        else:
            yield replace(_unsplit(place, options), name=shown)


def _unsplit(place: PathLike, options: Options) -> Served:
    if options.workers or options.dtype != "float32" or options.quantize or options.batch:
        raise InputError(
            "--workers, --dtype, --quantize and --batch are for the built-in transformers. "
            "This model runs on one node, in float32."
        )
    loaded = load(place, options.checkpoint, device=options.device, trust_code=options.trust_code)
    check_applies("serve model", loaded.config.task_kind, loaded.name)
    if isinstance(loaded, Predictor | Transcriber):
        return loaded
    context, slides = _context(loaded.name, loaded.config.model, options), loaded.config.model.positions is None
    cache_tokens = options.max_requests * context if slides else _cache_tokens(context, options)
    return TextGenerator(
        loaded.name, loaded.tokenizer, loaded.prompting, min(context, cache_tokens), slides, cache_tokens, loaded.model
    )


def _context(name: str, config: ModelConfig, options: Options) -> int:
    if not config.positions and not family_of(config).splits_into_layers:
        return config.context  # an MLP takes no other
    if (context := options.context or min(config.longest, DEFAULT_CONTEXT)) > config.longest:
        raise InputError(f"--context is {context:,}, and {name} takes {config.longest:,} tokens at most.")
    return context


def _cache_tokens(context: int, options: Options) -> int:
    cache_tokens = options.cache_tokens or max(context, min(DEFAULT_CONTEXT, options.max_requests * context))
    if options.context and cache_tokens < context:
        raise InputError(f"--cache-tokens should have room for one whole request: at least --context, {context:,}.")
    return cache_tokens


def _pinned(run: RunFolder, checkpoint: Checkpoint, stack: ExitStack) -> Checkpoint:
    """Protect a checkpoint from pruning: a run that is still training deletes old ones, and moved layers are reread.

    It is hard-linked beside the run, where links cost no space and no cleaner of temporary files looks.
    """
    if run.state == "completed" or not os.access(run.path.parent, os.W_OK):
        return checkpoint
    for other in run.path.parent.glob(f"{PINNED}*"):
        with suppress(OSError):
            if any(other.glob("*-step*")) and not is_locked(other):  # its head had locked it, and was killed
                files.remove(other)
    folder = Path(stack.enter_context(TemporaryDirectory(prefix=PINNED, dir=run.path.parent)))
    stack.enter_context(locked(folder))
    copy = folder / checkpoint.name
    shutil.copytree(checkpoint.path, copy, ignore=shutil.ignore_patterns(OPTIMIZER), copy_function=files.link_or_copy)
    return replace(checkpoint, path=copy)


def _layered(name: str, stored: StoredModel, options: Options) -> TextGenerator:
    config, context = stored.config, _context(name, stored.config, options)
    cache_tokens = _cache_tokens(context, options)
    spec = ModelSpec(network_of(stored), stored.shapes, options.dtype, cache_tokens, options.quantize, options.batch)
    skeleton, size = spec.skeleton(), getattr(torch, options.dtype).itemsize
    layer = sum(_bytes(one, size, options.quantize) for one in skeleton.blocks[0].parameters())
    outside = [one for name, one in skeleton.named_parameters() if not name.startswith(skeleton.BLOCKS)]
    ends = sum(_bytes(one, size, options.quantize and "int8") for one in outside)
    cache = 2 * (config.kv_heads or config.heads) * config.head_width * cache_tokens
    sizes = Sizes(config.layers, layer, cache * size, ends)
    if sizes.ends > options.memory:
        raise InputError(
            f"The head holds the embedding and the output layer, {units.size(sizes.ends)}, and its memory is "
            f"{units.size(options.memory)}. Raise --memory, or use --quantize int8."
        )
    network = LayeredModel(spec, stored.weights, sizes, pick_device(options.device), secrets.token_hex(8))
    slides = config.positions is None
    return TextGenerator(
        name, stored.tokenizer, stored.prompting, min(context, cache_tokens), slides, cache_tokens, network
    )


def _bytes(tensor: torch.Tensor, value_bytes: int, kind: str | None) -> int:
    quantized = kind and tensor.ndim == 2 and quantize.quantized_bytes(len(tensor), tensor.shape[1], kind)
    return quantized or tensor.numel() * value_bytes
