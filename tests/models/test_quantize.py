import pytest
import torch

from trainkit.models.lm.quantize import dequantize, quantize, quantized_bytes


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.008), ("int4", 0.078)])
def test_a_quantised_matrix_is_near_the_whole_one_and_has_the_stated_size(kind, error):
    torch.manual_seed(0)
    weight = torch.randn(40, 96)
    weight[0], weight[1] = 0, 0.5
    packed = quantize(weight, kind)
    assert packed.nbytes == quantized_bytes((40, 96), kind)
    assert (dequantize(packed, torch.float32) - weight).norm() / weight.norm() < error
