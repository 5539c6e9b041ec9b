import pytest
import torch

import trainkit
from tests.pretrained import FAMILIES, oracle
from trainkit.inference.kv_cache import KVCache


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("variant", FAMILIES)
def test_the_inference_model_gives_transformers_logits_for_pieces_and_single_tokens(pretrained, variant, dtype):
    folder, tokens, cache = pretrained(variant, dtype), torch.arange(5, 17)[None], KVCache(12)
    quick = trainkit.load(folder, device="cpu").optimize_for_inference().model
    with torch.no_grad():
        ours = torch.cat([quick(piece, cache) for piece in tokens.split([5, 1, 4, 1, 1], dim=1)], dim=1)
        torch.testing.assert_close(ours, oracle(folder)[0](tokens).logits[:, [4, 5, 9, 10, 11]], atol=1e-4, rtol=0)
