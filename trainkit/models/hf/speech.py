"""Speech recognisers: Whisper, and models with a CTC head such as wav2vec2."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.models.hf.alignment import token_starts
from trainkit.models.hf.base import TransformersModel

PADDING = -100  # of the targets
FRAME = 0.02  # seconds, of one of Whisper's encoded frames

Languages = Sequence[str | None]  # one for each clip
Heard = tuple[list[int], list[float]]  # ids; and the second at which each starts, and at which the last ends


class SpeechModel(TransformersModel):
    def forward(self, inputs: Tensor, targets: Tensor, is_encoded: bool = False) -> tuple[Tensor, Tensor]:
        """The loss summed over the transcripts' tokens, and their count."""
        raise NotImplementedError

    def transcribe(self, encoded: list[Tensor], languages: Languages) -> list[list[int]]:
        """Greedy decoding, into ids that the model's tokenizer turns into text."""
        raise NotImplementedError

    def listen(self, encoded: list[Tensor], languages: Languages, seconds: list[float]) -> list[Heard]:
        """As `transcribe`, for clips of these lengths, with times."""
        raise NotImplementedError


class Whisper(SpeechModel):
    """Its inputs are log-mel spectrograms of 30 s. Its targets start with the prompt, which is not trained on."""

    auto_class = "AutoModelForSpeechSeq2Seq"

    def encoder(self) -> list[nn.Module]:
        return [self.network.get_encoder()]

    def encode(self, inputs: Tensor) -> list[Tensor]:
        return list(self.network.get_encoder()(inputs).last_hidden_state)

    def forward(self, inputs: Tensor, targets: Tensor, is_encoded: bool = False, as_log_probs: bool = False) -> Any:
        encoded = inputs if is_encoded else self.network.get_encoder()(inputs).last_hidden_state
        if as_log_probs:
            return self.log_probs(encoded, targets)
        wanted = targets[:, self.prompt_length :]
        logits = self._logits(encoded, targets)[:, self.prompt_length - 1 :].flatten(0, 1).float()
        total = F.cross_entropy(logits, wanted.flatten(), ignore_index=PADDING, reduction="sum")
        return total, (wanted != PADDING).sum()

    def log_probs(self, encoded: Tensor, targets: Tensor) -> Tensor:
        """(batch, positions, vocabulary), for each target after the first."""
        return self._logits(encoded, targets).float().log_softmax(2)

    def token_scores(self, log_probs: Tensor, targets: Tensor) -> Tensor:
        """The log-probability of each token after the prompt, and 0 for padding."""
        wanted = targets[:, self.prompt_length :]
        scores = log_probs[:, self.prompt_length - 1 :].gather(2, wanted.clamp_min(0)[..., None])[..., 0]
        return scores * (wanted != PADDING)

    def targets(self, texts: list[list[int]], languages: Languages, width: int | None = None) -> Tensor:
        """Each text between its prompt and its end. With `width`, cut or padded to so many tokens after the prompt."""
        settings = self.network.generation_config
        length = self.prompt_length + (width or 1 + max(map(len, texts)))
        rows = []
        for ids, code in zip(texts, languages, strict=True):
            middle = [settings.lang_to_id[f"<|{code}|>"], settings.task_to_id["transcribe"]] if self.languages else []
            row = [settings.decoder_start_token_id, *middle, settings.no_timestamps_token_id, *ids, self._end]
            rows.append((row + [PADDING] * length)[:length])
        return torch.tensor(rows)[:, : self.network.config.max_target_positions + 1]

    def transcribe(self, encoded: list[Tensor], languages: Languages, sampled: int = 0) -> list[list[int]]:
        """With `sampled`, up to so many tokens are drawn at random instead."""
        from transformers.modeling_outputs import BaseModelOutput

        options: dict[str, Any] = {"language": list(languages), "task": "transcribe"} if self.languages else {}
        options |= {"temperature": 1.0, "top_k": 0, "max_new_tokens": sampled} if sampled else {}
        outputs = BaseModelOutput(last_hidden_state=torch.stack(encoded))
        rows = self.network.generate(encoder_outputs=outputs, num_beams=1, **options).tolist()
        return [[token for token in row if token < self._end] for row in rows]  # all special tokens come after it

    def listen(self, encoded: list[Tensor], languages: Languages, seconds: list[float]) -> list[Heard]:
        texts = self.transcribe(encoded, languages)
        return list(map(self._timed, encoded, texts, languages, seconds))

    def _timed(self, encoded: Tensor, ids: list[int], language: str | None, seconds: float) -> Heard:
        """No ids if the model itself finds it likely that nobody speaks."""
        if not ids:
            return [], []
        targets = self.targets([ids], [language]).to(encoded.device)
        with self._attention_scores() as found:
            log_probs = self.log_probs(encoded[None], targets)
        no_speech = log_probs[0, 0, self.network.generation_config.no_timestamps_token_id - 1].exp()
        if _is_invented(ids, self.token_scores(log_probs, targets)[0], float(no_speech), seconds):
            return [], []
        scores = torch.cat(found)[:, self.prompt_length - 1 :, : max(1, round(seconds / FRAME))]
        return ids, [FRAME * frame for frame in token_starts(scores)]

    @contextmanager
    def _attention_scores(self) -> Iterator[list[Tensor]]:
        """After one clip's pass, it holds (heads, tokens, frames) for the heads that follow the audio in time."""
        layers = [layer.encoder_attn for layer in self.network.get_decoder().layers]
        upper = itertools.product(range(len(layers) // 2, len(layers)), range(layers[0].num_heads))
        heads = getattr(self.network.generation_config, "alignment_heads", None) or list(upper)
        outputs: dict[nn.Module, Tensor] = {}
        found: list[Tensor] = []
        with ExitStack() as hooks:
            for projection in (one for layer in layers for one in (layer.q_proj, layer.k_proj)):
                hooks.enter_context(projection.register_forward_hook(lambda own, _, out: outputs.update({own: out[0]})))
            yield found
        for number, head in heads:
            layer = layers[number]
            queries, keys = (outputs[one].chunk(layer.num_heads, 1)[head] for one in (layer.q_proj, layer.k_proj))
            found.append((queries @ keys.T)[None] / math.sqrt(keys.shape[1]))

    @property
    def languages(self) -> list[str]:
        """Their codes. Empty if it knows only English."""
        return [token[2:-2] for token in self.network.generation_config.lang_to_id] if self._is_multilingual else []

    def language_scores(self, encoded: list[Tensor]) -> Tensor:
        """(clips, languages): log-probabilities. They are all low for a clip in which nobody speaks."""
        settings = self.network.generation_config
        starts = torch.full((len(encoded), 2), settings.decoder_start_token_id, device=encoded[0].device)
        return self._logits(torch.stack(encoded), starts)[:, 0].log_softmax(1)[:, list(settings.lang_to_id.values())]

    def _logits(self, encoded: Tensor, targets: Tensor) -> Tensor:
        given = targets[:, :-1].clamp_min(0)
        return self.network(encoder_outputs=(encoded,), decoder_input_ids=given, use_cache=False).logits

    @property
    def prompt_length(self) -> int:
        return 4 if self._is_multilingual else 2  # start, [language, task,] no timestamps

    @property
    def _end(self) -> int:
        return int(self.network.config.eos_token_id)

    @property
    def _is_multilingual(self) -> bool:
        return bool(getattr(self.network.generation_config, "is_multilingual", False))


class CTCModel(SpeechModel):
    """Its inputs are waveforms or frames, padded with NaN.

    Each clip has its own forward pass. wav2vec2-base takes no attention mask, so padding would change its output.
    """

    auto_class = "AutoModelForCTC"

    def encoder(self) -> list[nn.Module]:
        return [self.network.base_model]

    def modules_to_freeze(self) -> list[nn.Module]:
        """The convolutional feature encoder, as is usual. The CTC head alone can learn little."""
        return [module for name, module in self.network.base_model.named_children() if name == "feature_extractor"]

    def encode(self, inputs: Tensor) -> list[Tensor]:
        return [self.network.base_model(_unpadded(clip)[None])[0][0] for clip in inputs]

    def forward(self, inputs: Tensor, targets: Tensor, is_encoded: bool = False) -> tuple[Tensor, Tensor]:
        encoded = list(map(_unpadded, inputs)) if is_encoded else self.encode(inputs)
        logits = [self._logits(clip).float().log_softmax(-1) for clip in encoded]
        lengths = (targets != PADDING).sum(1)
        total = F.ctc_loss(  # on the CPU, since CUDA's is not deterministic and mps has none
            nn.utils.rnn.pad_sequence(logits).cpu(),
            targets.cpu().clamp_min(0),
            torch.tensor(list(map(len, logits))),
            lengths.cpu(),
            blank=self.network.config.pad_token_id,
            reduction="sum",
            zero_infinity=True,
        )
        return total.to(inputs.device), lengths.sum()

    def transcribe(self, encoded: list[Tensor], languages: Languages) -> list[list[int]]:
        return [self._logits(_unpadded(clip)).argmax(-1).tolist() for clip in encoded]

    def listen(self, encoded: list[Tensor], languages: Languages, seconds: list[float]) -> list[Heard]:
        """It has an id for each frame."""
        pairs = zip(self.transcribe(encoded, languages), seconds, strict=True)
        return [(ids, torch.linspace(0, length, len(ids) + 1).tolist()) for ids, length in pairs]

    def _logits(self, encoded: Tensor) -> Tensor:
        return self.network.lm_head(encoded)


def _is_invented(ids: list[int], log_probs: Tensor, no_speech: float, seconds: float) -> bool:
    """In noise Whisper hears a stock phrase such as "Thank you", and is unsure of it.

    It also gives a lone word in a short clip up to 0.8 for `no_speech`, so that needs more.
    """
    if no_speech <= (0.6 if seconds >= 2 else 0.85):
        return False
    is_stock = len(set(ids)) <= 10 and log_probs[0] < -1
    return bool(is_stock or log_probs.mean() < -1)


def _unpadded(clip: Tensor) -> Tensor:
    return clip[: int((~clip.reshape(len(clip), -1)[:, 0].isnan()).sum())]
