"""Keeping what Whisper knows while it learns: on babble, its predictions are held near the pretrained model's.

A few hundred similar clips would teach it that all speech is like them. No other speech is at hand, so the babble is
spliced from scraps of the clips, some reversed. The pretrained model hears all kinds of words in it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from trainkit.base.console import Progress
from trainkit.base.extras import quiet_transformers
from trainkit.base.seeding import derive_seed, preserved_rng_state
from trainkit.data.audio.audio_files import Samples
from trainkit.data.audio.preprocessor import SpeechProcessor
from trainkit.data.io.cache import cached
from trainkit.models.hf.speech import PADDING, Whisper
from trainkit.training.evaluate import evaluating

MOST = 32  # stretches of babble
BATCH = 8
EVERY = 4  # one training clip in so many brings a stretch into its batch
SECONDS = (1.5, 6.0)  # of a stretch
SCRAP = (0.08, 0.25)  # seconds
TOKENS = 20  # that are sampled for a stretch
LIKELIEST = 256  # tokens whose probabilities are kept at each position


@dataclass(frozen=True)
class Rehearsal:
    tensors: dict[str, Tensor]  # inputs, targets, and at each position the likeliest tokens' ids and log_probs
    is_encoded: bool
    prompt_length: int

    def chosen(self, indices: Sequence[int], epochs: Sequence[int]) -> Tensor:
        """For each clip its stretch, or -1. It depends on no other clip, so a batch can be split in any way."""
        count = len(self.tensors["inputs"])
        draws = [
            derive_seed(0, "rehearsal", int(index), int(epoch)) for index, epoch in zip(indices, epochs, strict=True)
        ]
        return torch.tensor([draw // EVERY % count if draw % EVERY == 0 else -1 for draw in draws])

    def divergences(self, model: nn.Module, chosen: Tensor) -> Tensor:
        """For each stretch, the KL divergence from the pretrained model, as a mean over its tokens."""
        own = {name: tensor[chosen.cpu()].to(chosen.device) for name, tensor in self.tensors.items()}
        log_probs = model(own["inputs"], own["targets"], is_encoded=self.is_encoded, as_log_probs=True)
        theirs, ours = (_with_rest(one) for one in (own["log_probs"], log_probs.gather(2, own["ids"])))
        is_token = own["targets"][:, 1:] != PADDING
        return ((theirs.exp() * (theirs - ours)).sum(2) * is_token).sum(1) / is_token.sum(1)


def rehearsal_for(
    model: Whisper,
    processor: SpeechProcessor,
    clip: Callable[[int], tuple[Samples, str | None]],
    clips: int,
    is_encoded: bool,
    key: Any,
) -> Rehearsal:
    """`model` has its pretrained weights. `clip` gives a training clip's samples and language."""

    def build(folder: Path) -> dict[str, Any]:
        draws = np.random.default_rng(0)
        count = BATCH * min(MOST // BATCH, 1 + clips // 50)
        parts = []
        with evaluating(model), preserved_rng_state(), quiet_transformers(), Progress("rehearsal", count) as progress:
            torch.manual_seed(0)
            for _ in range(count // BATCH):
                sources = [[clip(int(row)) for row in draws.integers(clips, size=8)] for _ in range(BATCH)]
                sounds = [_babble([samples for samples, _ in some], processor, draws) for some in sources]
                inputs = torch.from_numpy(np.stack(list(map(processor.features, sounds))))
                parts.append(_answers(model, inputs, [some[0][1] for some in sources], is_encoded))
                progress.advance(BATCH)
        save_file({name: torch.cat([part[name].cpu() for part in parts]) for name in parts[0]}, folder / "tensors")
        return {}

    folder, _ = cached("rehearsal", [key, is_encoded], build, is_private=True)
    return Rehearsal(load_file(folder / "tensors"), is_encoded, model.prompt_length)


def _babble(clips: list[Samples], processor: SpeechProcessor, draws: np.random.Generator) -> Samples:
    length = int(min(draws.uniform(*SECONDS), processor.longest) * processor.rate)
    scraps: list[Samples] = []
    while sum(map(len, scraps)) < length:
        clip = clips[draws.integers(len(clips))]
        size = min(len(clip), int(draws.uniform(*SCRAP) * processor.rate))
        starts = draws.integers(len(clip) - size + 1, size=2)
        scrap = max(
            (clip[start : start + size] for start in starts), key=lambda one: float(one.std())
        )  # seldom a pause
        fade = np.minimum(1, np.minimum(np.arange(size), np.arange(size)[::-1]) / (0.01 * processor.rate))
        scraps.append(scrap[:: draws.choice([1, -1])] * fade * 0.05 / (clip.std() + 1e-6))
    return np.concatenate(scraps)[:length].astype(np.float32)


def _answers(model: Whisper, inputs: Tensor, languages: list[str | None], is_encoded: bool) -> dict[str, Tensor]:
    encoded = torch.stack(model.encode(inputs.to(next(model.parameters()).device)))
    texts = model.transcribe(list(encoded), languages, sampled=TOKENS)
    targets = model.targets(texts, languages, width=TOKENS).to(encoded.device)
    log_probs, ids = model.log_probs(encoded, targets).topk(LIKELIEST)
    return {"inputs": encoded if is_encoded else inputs, "targets": targets, "ids": ids, "log_probs": log_probs}


def _with_rest(log_probs: Tensor) -> Tensor:
    """All the other tokens count as one."""
    return torch.cat([log_probs, (1 - log_probs.exp().sum(2, keepdim=True)).clamp_min(1e-5).log()], dim=2)
