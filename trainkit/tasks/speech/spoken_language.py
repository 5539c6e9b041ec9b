"""Finding the language of a set of clips, from how they sound and from their transcripts."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainkit.base.errors import InputError
from trainkit.base.extras import quiet_transformers
from trainkit.data.audio.clips import Clip
from trainkit.data.audio.preprocessor import SpeechProcessor, language_name
from trainkit.models.hf.speech import Whisper
from trainkit.training.evaluate import evaluating

SAMPLES = 8  # spread over the clips
SHORT = 2.0  # seconds. A shorter clip says too little, so the next ones are joined to it.
CANDIDATES = 5
CLEAR = 8.0  # nats, by which a sample must prefer another language to count as being in it


def detect_language(model: Whisper, processor: SpeechProcessor, clips: Sequence[Clip]) -> str:
    starts = np.unique(np.linspace(0, len(clips) - 1, SAMPLES).astype(int))
    samples = [_from(clips, int(start), processor.longest) for start in starts]
    sounds = [np.concatenate([processor.samples(clip.path, str(clip.path)) for clip in some]) for some in samples]
    texts = [processor.text_ids(" ".join(clip.text for clip in some)) for some in samples]
    with evaluating(model), quiet_transformers():
        inputs = torch.from_numpy(np.stack(list(map(processor.features, sounds))))
        encoded = model.encode(inputs.to(next(model.parameters()).device))
        by_sound = model.language_scores(encoded)
        likeliest = by_sound.exp().sum(0).argsort(descending=True)[:CANDIDATES].tolist()
        candidates: list[str] = [model.languages[index] for index in likeliest]
        by_text = [_text_scores(model, torch.stack(encoded), texts, code) for code in candidates]
    scores = by_sound[:, likeliest] + torch.stack(by_text, dim=1)
    best = int(scores.sum(0).argmax())
    others = Counter(int(row.argmax()) for row in scores if row.max() - row[best] > CLEAR)
    if others.total() > 1:
        names = " and ".join(language_name(candidates[index]) for index in (best, *others))
        raise InputError(
            f"The clips seem to be in several languages: {names}. Give each clip's in a column `language`. "
            f"If they are all in one, name it, as in data.language={candidates[best]}."
        )
    return candidates[best]


def _from(clips: Sequence[Clip], start: int, longest: float) -> list[Clip]:
    found = [clips[start]]
    if found[0].seconds < SHORT:
        for step in range(1, min(8, len(clips))):
            clip = clips[(start + step * max(1, len(clips) // 70)) % len(clips)]
            if sum(one.seconds for one in (*found, clip)) <= min(3 * SHORT, longest):
                found.append(clip)
    return found


def _text_scores(model: Whisper, encoded: Tensor, texts: list[list[int]], language: str) -> Tensor:
    """The log-probability of each transcript's start."""
    targets = model.targets([ids[:24] for ids in texts], [language] * len(texts)).to(encoded.device)
    return model.token_scores(model.log_probs(encoded, targets), targets).sum(1)
