"""Speech recognisers: Whisper, and models with a CTC head such as wav2vec2."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.models.hf.base import TransformersModel

PADDING = -100  # of the targets


class SpeechModel(TransformersModel):
    def forward(self, inputs: Tensor, targets: Tensor, is_encoded: bool = False) -> tuple[Tensor, Tensor]:
        """The loss summed over the transcripts' tokens, and their count."""
        raise NotImplementedError

    def transcribe(self, encoded: list[Tensor], language: str | None) -> list[list[int]]:
        """Greedy decoding, into ids that the model's tokenizer turns into text."""
        raise NotImplementedError


class Whisper(SpeechModel):
    """Its inputs are log-mel spectrograms of 30 s. Its targets start with the prompt, which is not trained on."""

    auto_class = "AutoModelForSpeechSeq2Seq"

    def encoder(self) -> list[nn.Module]:
        return [self.network.get_encoder()]

    def encode(self, inputs: Tensor) -> list[Tensor]:
        return list(self.network.get_encoder()(inputs).last_hidden_state)

    def forward(self, inputs: Tensor, targets: Tensor, is_encoded: bool = False) -> tuple[Tensor, Tensor]:
        encoded = inputs if is_encoded else self.network.get_encoder()(inputs).last_hidden_state
        prompt = 4 if self._is_multilingual else 2  # start, [language, task,] no timestamps
        given = targets[:, :-1].clamp_min(0)
        wanted = targets[:, prompt:]
        logits = self.network(encoder_outputs=(encoded,), decoder_input_ids=given, use_cache=False).logits
        logits = logits[:, prompt - 1 :].flatten(0, 1).float()
        total = F.cross_entropy(logits, wanted.flatten(), ignore_index=PADDING, reduction="sum")
        return total, (wanted != PADDING).sum()

    def transcribe(self, encoded: list[Tensor], language: str | None) -> list[list[int]]:
        from transformers.modeling_outputs import BaseModelOutput

        prompt = {"language": language, "task": "transcribe"} if self._is_multilingual else {}
        outputs = BaseModelOutput(last_hidden_state=torch.stack(encoded))
        return self.network.generate(encoder_outputs=outputs, num_beams=1, **prompt).tolist()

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

    def transcribe(self, encoded: list[Tensor], language: str | None) -> list[list[int]]:
        return [self._logits(_unpadded(clip)).argmax(-1).tolist() for clip in encoded]

    def _logits(self, encoded: Tensor) -> Tensor:
        return self.network.lm_head(encoded)


def _unpadded(clip: Tensor) -> Tensor:
    return clip[: int((~clip.reshape(len(clip), -1)[:, 0].isnan()).sum())]
