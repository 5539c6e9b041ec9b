"""When each token is spoken, from where a decoder's attention lies in the audio (Radford et al., 2022)."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

SMOOTHING = 5  # frames


def token_starts(scores: Tensor) -> list[int]:
    """From attention scores (heads, tokens, frames), the frame at which each token starts. They never go back."""
    weights = scores.float().softmax(2)
    weights = (weights - weights.mean(1, keepdim=True)) / (weights.std(1, keepdim=True, correction=0) + 1e-9)
    smooth = F.avg_pool1d(weights.mean(0), SMOOTHING, stride=1, padding=SMOOTHING // 2)
    totals = F.pad(smooth, (1, 0)).cpu().double().cumsum(1).numpy()  # of a token's weights before each frame
    best = totals[0]  # by frame: the highest sum with which the tokens so far can end there
    choices = []
    for own in totals[1:]:
        choices.append(best - own)
        best = own + np.maximum.accumulate(choices[-1])
    starts = [totals.shape[1] - 1]
    for choice in reversed(choices):
        starts.append(int(choice[: starts[-1] + 1].argmax()))
    return [0, *starts[:0:-1]]
