import json
import math
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from trainkit import InputError
from trainkit.runs.predictions import write_predictions


def stored(kind, value):
    write_predictions(Path(), 1, lambda: ["item"], [{kind: value}])
    return f"predictions/{json.loads(Path('predictions/step_1.json').read_text())['outputs'][0][kind]}"


@pytest.mark.parametrize(
    ("image", "pixels"),
    [
        (np.array([[0, 7]], np.uint8), [[0, 7]]),
        (np.array([[True, False]]), [[255, 0]]),
        (np.array([[0.2, math.nan, math.inf]]), [[51, 0, 0]]),
        (np.array([[-1, 0, 4]]), [[0, 51, 255]]),
        (np.full((2, 2, 1), 0.2), [[51, 51], [51, 51]]),
        (torch.tensor([[[0.25, 1]]], dtype=torch.bfloat16), [[64, 255]]),
        (torch.tensor([[[1.0, 0]], [[0, 1]], [[0.2, 0]]], requires_grad=True), [[[255, 0, 51], [0, 255, 0]]]),
        (torch.arange(4, dtype=torch.uint8).reshape(4, 1, 1), [[[0, 1, 2, 3]]]),
    ],
)
def test_an_array_or_a_tensor_becomes_an_image(image, pixels):
    with Image.open(stored("image", image)) as file:
        assert np.asarray(file).tolist() == pixels


@pytest.mark.parametrize(
    ("samples", "frames"),
    [
        ([0, 0.25, 1, -2.0, math.nan], [0, 8192, 32767, -32768, 0]),
        (np.array([5, -32768], np.int16), [5, -32768]),
        (np.array([1, -1], np.float16), [32767, -32767]),
        (torch.tensor([[0.25, -1]], dtype=torch.bfloat16, requires_grad=True), [8192, -32767]),
    ],
)
def test_samples_become_a_wav_file(samples, frames):
    with wave.open(stored("audio", (samples, np.int64(8000)))) as file:
        assert (file.getframerate(), np.frombuffer(file.readframes(9), "<i2").tolist()) == (8000, frames)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *(("image", value) for value in (np.zeros(4), np.zeros((5, 5, 5)), np.zeros((0, 4)), [[1], [1, 2]], object())),
        *(("audio", value) for value in (np.zeros(9), (np.zeros((2, 9)), 8000), ([0.0] * 9, 0), (["a", "b"], 8000))),
    ],
)
def test_what_is_no_image_or_audio_is_refused(kind, value):
    with pytest.raises(InputError, match="is a path"):
        stored(kind, value)
