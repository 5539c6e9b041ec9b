import pytest
import torch
import torch.nn.functional as F

from trainkit.config.model import ModelConfig
from trainkit.inference.kv_cache import KVCache
from trainkit.models.families import build_model, family_of
from trainkit.models.lm import kernels

VOCAB = 37
SHAPE = {"layers": 2, "heads": 4, "width": 32, "context": 16, "mlp_width": 48}
VARIANTS = {
    "qwen3": {"kv_heads": 2},
    "llama": {"qk_norm": False, "tie_embeddings": True, "rope_theta": 500.0},
    "gpt2": {"kind": "gpt2"},
    "nanogpt": {"kind": "gpt2", "bias": False, "tie_embeddings": False},
}


def randomised(variant):
    """With every weight random, norm weights and biases too, so that no mistake hides behind a zero or a one."""
    torch.manual_seed(0)
    config = ModelConfig(**SHAPE, **VARIANTS[variant])
    model = build_model(config, {"vocab_size": VOCAB}).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    return config, model


def in_transformers(variant):
    import transformers as hf

    if variant == "gpt2":
        sizes = {"n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 48}
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCAB, activation_function="gelu", **sizes))
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    if variant == "qwen3":
        return hf.Qwen3ForCausalLM(hf.Qwen3Config(num_key_value_heads=2, head_dim=8, **sizes))
    rope = {"rope_type": "default", "rope_theta": 500.0}
    return hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=True, rope_parameters=rope, **sizes))


@pytest.mark.parametrize("variant", ["qwen3", "llama", "gpt2"])
def test_names_logits_and_gradients_are_those_of_transformers(variant):
    _, model = randomised(variant)
    oracle = in_transformers(variant).eval()
    oracle.load_state_dict(model.state_dict(), strict=True)
    tokens = torch.randint(VOCAB, (3, 16))
    ours, theirs = model(tokens), oracle(tokens).logits
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    for logits in (ours, theirs):
        F.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
    gradients = [{name: parameter.grad for name, parameter in each.named_parameters()} for each in (model, oracle)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_cache_gives_the_logits_of_a_full_pass(variant):
    _, model = randomised(variant)
    tokens, cache = torch.randint(VOCAB, (2, 16)), KVCache(16)
    with torch.no_grad():
        cached = torch.cat([model(piece, cache) for piece in tokens.split([5, 1, 9, 1], dim=1)], dim=1)
        torch.testing.assert_close(cached, model(tokens)[:, [4, 5, 14, 15]])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_size_is_known_before_the_model_is_built(variant):
    config, model = randomised(variant)
    assert family_of(config).size(config, {"vocab_size": VOCAB}).parameters == sum(
        parameter.numel() for parameter in model.parameters()
    )


def test_a_zero_initialised_model_starts_by_guessing_evenly():
    model = build_model(ModelConfig(**SHAPE, zero_init=True), {"vocab_size": VOCAB})
    assert not model(torch.randint(VOCAB, (1, 4))).any()


@pytest.mark.parametrize("variant", ["qwen3", "gpt2"])
def test_linear_layers_run_as_convolutions_compute_the_same(variant, monkeypatch):
    _, model = randomised(variant)
    tokens = torch.randint(VOCAB, (3, 16))

    def outcome(as_convolutions):
        monkeypatch.setattr(kernels, "CONVOLUTION_IS_FASTER", as_convolutions)
        with torch.profiler.profile() as profile:
            logits = model(tokens)
        assert any("conv" in event.name for event in profile.events()) == as_convolutions
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    monkeypatch.setattr(kernels, "CONVOLUTION_FROM", 0)
    torch.testing.assert_close(outcome(True), outcome(False), atol=1e-5, rtol=1e-3)


def test_the_norm_of_a_zero_vector_has_torchs_gradient():
    x, weight = torch.zeros(2, 8, requires_grad=True), torch.rand(8, requires_grad=True)
    ours = torch.autograd.grad(kernels.rms_norm(x, weight, 1e-6).sum(), (x, weight))
    torch.testing.assert_close(ours, torch.autograd.grad(F.rms_norm(x, (8,), weight, 1e-6).sum(), (x, weight)))
