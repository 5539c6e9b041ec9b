"""Opens the model that a head serves. A built-in transformer's weights are loaded lazily, layer by layer."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from trainkit.base import files, units
from trainkit.base.devices import DTYPES, pick_device
from trainkit.base.errors import InputError
from trainkit.config.load import load_config
from trainkit.config.model import ModelConfig
from trainkit.experiment.load import load, revision_of
from trainkit.experiment.plain_export import read_plain_export
from trainkit.experiment.pretrained import network_of, open_model, stored_in
from trainkit.experiment.reopen import check_applies, open_if_run
from trainkit.hub.stored import StoredModel
from trainkit.inference import quantize
from trainkit.inference.module_runner import ModuleRunner
from trainkit.inference.stage import ModelSpec
from trainkit.models.families import family_of
from trainkit.runs.checkpoint import OPTIMIZER, Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike
from trainkit.runs.lock import is_locked, locked
from trainkit.serving.cluster.balancer import Balancer, LayeredModel
from trainkit.serving.cluster.pipeline import ClusterEngine
from trainkit.serving.cluster.placement import Sizes
from trainkit.serving.engine import AsyncEngine
from trainkit.serving.language import ServedLanguageModel
from trainkit.serving.openai.schemas import ModelInfo
from trainkit.serving.predict import ServedPredictor
from trainkit.serving.served_model import ServedModel
from trainkit.serving.speech import ServedTranscriber
from trainkit.tasks.heads.base import Threshold
from trainkit.tasks.predictor import Predictor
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
    threshold: Threshold | None = None


@contextmanager
def opened(name: str | None, options: Options) -> Iterator[ServedModel]:
    if options.dtype not in DTYPES:
        raise InputError(f"--dtype should be one of {', '.join(DTYPES)}, not {options.dtype}.")
    if options.quantize not in (None, *quantize.KINDS):
        raise InputError(f"--quantize should be {' or '.join(quantize.KINDS)}, not {options.quantize}.")
    run = open_if_run(name, options.runs, options.trust_code, "serve model")
    source = name or ""
    if run and family_of(load_config(run.config)).splits_into_layers:
        with ExitStack() as stack:
            stored = run.store.read(options.checkpoint, lambda found: stored_in(run, _pinned(run, found, stack)))
            yield _in_layers(run.id, stored, options)
    elif run or read_plain_export(Path(source).expanduser()):
        yield _whole(run.path if run else source, options)
    else:
        stored = open_model(source, revision_of(options.checkpoint), options.runs)
        shown = Path(stored.name).name if stored.revision is None else stored.name
        if family_of(stored.config).splits_into_layers:
            yield _in_layers(shown, stored, options)
        else:
            yield _whole(source, options, shown)


def _whole(source: PathLike, options: Options, name: str | None = None) -> ServedModel:
    if options.workers or options.dtype != "float32" or options.quantize or options.batch:
        raise InputError(
            "--workers, --dtype, --quantize and --batch are for the built-in transformers. "
            "This model runs on one node, in float32."
        )
    loaded = load(source, options.checkpoint, device=options.device, trust_code=options.trust_code)
    check_applies("serve model", loaded.config.task_kind, loaded.name)
    if options.threshold is not None:
        loaded = loaded.with_threshold(options.threshold)
    if name:
        loaded = replace(loaded, name=name)
    if isinstance(loaded, Predictor):
        return ServedPredictor(loaded)
    if isinstance(loaded, Transcriber):
        return ServedTranscriber(loaded)
    context = _context(loaded.name, loaded.config.model, options)
    slides = loaded.config.model.positions is None
    cache_tokens = options.max_requests * context if slides else _cache_tokens(context, options)
    info = ModelInfo(loaded.name, loaded.tokenizer, loaded.prompting, min(context, cache_tokens), slides)
    return ServedLanguageModel(info, AsyncEngine(ModuleRunner(loaded.model), cache_tokens), options.max_requests)


def _in_layers(name: str, stored: StoredModel, options: Options) -> ServedModel:
    if options.threshold is not None:
        raise InputError(f"--threshold is for a model with two classes or with tags, and {name} writes text.")
    context = _context(name, stored.config, options)
    cache_tokens = _cache_tokens(context, options)
    spec = ModelSpec(network_of(stored), stored.shapes, options.dtype, cache_tokens, options.quantize, options.batch)
    sizes = _sizes(spec, stored.config)
    if sizes.ends > options.memory:
        raise InputError(
            f"The head holds the embedding and the output layer, {units.size(sizes.ends)}, and its memory is "
            f"{units.size(options.memory)}. Raise --memory, or use --quantize int8."
        )
    slides = stored.config.positions is None
    info = ModelInfo(name, stored.tokenizer, stored.prompting, min(context, cache_tokens), slides)
    model = LayeredModel(spec, stored.weights, sizes, pick_device(options.device))
    balancer = Balancer(model, options.memory, options.workers)
    return ServedLanguageModel(info, ClusterEngine(balancer), options.max_requests, balancer)


def _context(name: str, config: ModelConfig, options: Options) -> int:
    if not config.positions and not family_of(config).takes_any_length:
        return config.context
    context = options.context or min(config.longest, DEFAULT_CONTEXT)
    if context > config.longest:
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


def _sizes(spec: ModelSpec, config: ModelConfig) -> Sizes:
    skeleton = spec.skeleton()
    value_bytes = getattr(torch, spec.dtype).itemsize
    ends = [tensor for name, tensor in skeleton.named_parameters() if not name.startswith(skeleton.BLOCKS)]
    cached_values = 2 * (config.kv_heads or config.heads) * config.head_width * spec.cache_tokens
    return Sizes(
        layers=config.layers,
        layer=sum(_bytes(tensor, value_bytes, spec.quantize) for tensor in skeleton.blocks[0].parameters()),
        cache=cached_values * value_bytes,
        ends=sum(_bytes(tensor, value_bytes, "int8" if spec.quantize else None) for tensor in ends),
    )


def _bytes(tensor: torch.Tensor, value_bytes: int, kind: str | None) -> int:
    quantized = quantize.quantized_bytes(len(tensor), tensor.shape[1], kind) if kind and tensor.ndim == 2 else None
    return quantized or tensor.numel() * value_bytes
