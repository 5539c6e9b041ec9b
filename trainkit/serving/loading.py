"""Opens the model that a head serves. A built-in transformer's weights are loaded lazily, layer by layer."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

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
from trainkit.hub.weights import Adapter
from trainkit.inference.module_runner import ModuleRunner
from trainkit.inference.stage import ModelSpec
from trainkit.inference.stage_weights import StageWeights
from trainkit.models.families import family_of
from trainkit.models.lm import quantize
from trainkit.runs.checkpoints.checkpoint import OPTIMIZER, Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike
from trainkit.runs.lock import is_locked, locked
from trainkit.serving.cluster.balancer import Balancer, LayeredModel
from trainkit.serving.cluster.pipeline import ClusterEngine
from trainkit.serving.cluster.placement import Sizes
from trainkit.serving.embeddings import ServedEmbedder
from trainkit.serving.engine import AsyncEngine
from trainkit.serving.entities import ServedEntityRecogniser
from trainkit.serving.language import ServedLanguageModel
from trainkit.serving.openai.model_info import ModelInfo
from trainkit.serving.predict import ServedPredictor
from trainkit.serving.served_model import ServedModel
from trainkit.serving.speech import ServedTranscriber
from trainkit.tasks.embedder import Embedder
from trainkit.tasks.entities import EntityRecogniser
from trainkit.tasks.heads.base import Threshold
from trainkit.tasks.predictor import Predictor
from trainkit.tasks.speech.transcribe import Transcriber

DEFAULT_CONTEXT = 8192  # tokens: the most that --context defaults to, and the KV cache's default size
PINNED = f"{files.UNFINISHED}served-"
_SHARING = "Only LoRA runs on one GPT-2, Llama or Qwen model, and that model itself, can share a server."
_SERVED: dict[type, Callable[[Any], ServedModel]] = {
    Predictor: ServedPredictor,
    Transcriber: ServedTranscriber,
    EntityRecogniser: ServedEntityRecogniser,
    Embedder: ServedEmbedder,
}  # by the class of a loaded model. Any other is a language model.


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
    batch: bool = True
    threshold: Threshold | None = None


@dataclass(frozen=True)
class _Source:
    name: str  # by which it is served
    path: PathLike
    layered: StoredModel | None = None  # None unless it is a built-in transformer


@contextmanager
def opened(names: Sequence[str | None], options: Options) -> Iterator[ServedModel]:
    """Several models must be LoRA runs on one base, or that base."""
    if options.dtype not in DTYPES:
        raise InputError(f"--dtype should be one of {', '.join(DTYPES)}, not {options.dtype}.")
    if options.quantize not in (None, *quantize.KINDS):
        raise InputError(f"--quantize should be {' or '.join(quantize.KINDS)}, not {options.quantize}.")
    with ExitStack() as stack:
        sources = [_source(name, options, stack) for name in names]
        layered = {source.name: source.layered for source in sources if source.layered}
        if len(layered) == len(sources):
            yield _in_layers(layered, options)
        elif len(sources) == 1:
            yield _whole(sources[0], options)
        elif other := next((source for source in sources if not source.layered), None):
            raise InputError(f"{other.name} needs a server of its own. {_SHARING}")
        else:
            raise InputError("Two of these models have the same name, so a request could not choose between them.")


def _source(name: str | None, options: Options, stack: ExitStack) -> _Source:
    if run := open_if_run(name, options.runs, options.trust_code, "serve model"):
        if not family_of(load_config(run.config)).splits_into_layers:
            return _Source(run.id, run.path)
        stored = run.store.read(options.checkpoint, lambda found: stored_in(run, _pinned(run, found, stack)))
        return _Source(run.id, run.path, stored)
    path = name or ""
    if read_plain_export(folder := Path(path).expanduser()):
        return _Source(folder.resolve().name, path)
    stored = open_model(path, revision_of(options.checkpoint), options.runs)
    shown = Path(stored.name).name if stored.revision is None else stored.name
    return _Source(shown, path, stored if family_of(stored.config).splits_into_layers else None)


def _whole(source: _Source, options: Options) -> ServedModel:
    if options.workers or options.dtype != "float32" or options.quantize:
        raise InputError(
            "--workers, --dtype and --quantize are for the built-in transformers. "
            "This model runs on one node, in float32."
        )
    loaded = load(source.path, options.checkpoint, device=options.device, trust_code=options.trust_code)
    check_applies("serve model", loaded.config.task_kind, loaded.name)
    if options.threshold is not None:
        loaded = loaded.with_threshold(options.threshold)
    loaded = replace(loaded, name=source.name)
    if served := _SERVED.get(type(loaded)):
        return served(loaded)
    context = _context(loaded.name, loaded.config.model, options)
    slides = loaded.config.model.positions is None
    cache_tokens = options.max_requests * context if slides else _cache_tokens(context, options)
    info = ModelInfo(loaded.name, loaded.tokenizer, loaded.prompting, min(context, cache_tokens), slides)
    return ServedLanguageModel([info], AsyncEngine(ModuleRunner(loaded.model), cache_tokens), options.max_requests)


def _in_layers(models: Mapping[str, StoredModel], options: Options) -> ServedModel:
    name, first = next(iter(models.items()))
    if options.threshold is not None:
        raise InputError(f"--threshold is for a model with two classes or with tags, and {name} writes text.")
    base = first.weights.without_adapter
    for other, stored in models.items():
        own = stored.weights.without_adapter
        if own.locations != base.locations and own.sha256 != base.sha256:
            raise InputError(f"{name} and {other} do not have the same base weights. {_SHARING}")
    trained_on = {stored.config.quantize for stored in models.values()}
    if len(trained_on) > 1 and not options.quantize:
        raise InputError("These models differ in model.quantize, and would share one base. Choose with --quantize.")
    options = replace(options, quantize=options.quantize or trained_on.pop())
    contexts = [_context(name, stored.config, options) for name, stored in models.items()]
    cache_tokens = _cache_tokens(max(contexts), options)
    spec = ModelSpec(network_of(first), first.shapes, options.dtype, cache_tokens, len(models), options.batch)
    adapters = [stored.weights.adapter for stored in models.values()]
    sizes = _sizes(spec, adapters, options.quantize)
    if sizes.ends > options.memory:
        raise InputError(
            f"The head holds the embedding and the output layer, {units.size(sizes.ends)}, and its memory is "
            f"{units.size(options.memory)}. Raise --memory, or use --quantize int8."
        )
    infos = []
    for number, (name, stored) in enumerate(models.items()):
        slides = stored.config.positions is None
        context = min(contexts[number], cache_tokens)
        infos.append(ModelInfo(name, stored.tokenizer, stored.prompting, context, slides, number))
    weights = StageWeights(spec.skeleton(), base, adapters, options.quantize, getattr(torch, options.dtype))
    balancer = Balancer(
        LayeredModel(spec, weights, sizes, pick_device(options.device)), options.memory, options.workers
    )
    return ServedLanguageModel(infos, ClusterEngine(balancer), options.max_requests, balancer)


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


def _sizes(spec: ModelSpec, adapters: Sequence[Adapter | None], quantized: str | None) -> Sizes:
    """They hold on any device: a CPU keeps its KV cache in float32, and a GPU its weights in `--dtype`."""
    skeleton = spec.skeleton()
    value_bytes = getattr(torch, spec.dtype).itemsize
    sizes = {
        name: quantize.quantized_bytes(tensor.shape, quantize.kind_for(name, quantized)) or tensor.numel() * value_bytes
        for name, tensor in skeleton.named_parameters()
    }
    ends = sum(size for name, size in sizes.items() if not name.startswith(skeleton.BLOCKS))
    adapted = sum(tensor.nbytes for adapter in adapters if adapter for tensor in adapter.tensors.values())
    layers = len(skeleton.blocks)
    _, kv_heads, head_size = skeleton.attention_sizes
    cache = 2 * kv_heads * head_size * spec.cache_tokens * torch.float32.itemsize
    return Sizes(layers, (sum(sizes.values()) - ends + adapted) // layers, cache, ends)
