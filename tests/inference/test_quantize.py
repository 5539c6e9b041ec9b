import pytest
import torch

from trainkit.inference.quantize import QuantizedLinear, dequantize, quantize, quantized_bytes


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.008), ("int4", 0.078)])
def test_the_kernels_multiply_by_the_rounded_weight(kind, error):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(40, 96), torch.randn(40), torch.randn(1, 5, 96)
    weight[0], weight[1] = 0, 0.5
    packed = quantize(weight, kind)
    rounded = dequantize(packed, torch.float32)
    assert packed.nbytes == quantized_bytes(40, 96, kind)
    assert (rounded - weight).norm() / weight.norm() < error
    expected = x.bfloat16().float() @ rounded.T + bias
    torch.testing.assert_close(QuantizedLinear(packed, bias)(x), expected, rtol=0.01, atol=0.02)
