import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from tests.models.test_models import VOCAB, randomised
from trainkit import TrainkitError
from trainkit.config.model import Lora
from trainkit.data.text.tokenizer import Tokenizer, byte_definition
from trainkit.inference.compiled_model import CompiledModel
from trainkit.inference.generate import Generator, generate
from trainkit.inference.reply import Settings
from trainkit.inference.sampling import Sampler, Sampling
from trainkit.models.lora import adapters_disabled, with_adapters


def sampled(model, prompt, count, sampling, suppressed=()):
    return generate(model, [prompt], Settings(count, sampling, suppressed=suppressed), 16)[0]


class Uncached(nn.Module):
    """A user's own model: it takes no cache, and `change` may alter its logits."""

    def __init__(self, model, change=lambda logits: logits):
        super().__init__()
        self.model = model
        self.change = change
        self.calls = []

    def forward(self, tokens):
        self.calls.append(tuple(tokens.shape))
        return self.change(self.model(tokens))


def streamed(model):
    return "".join(Generator(model).stream([1], Settings(5, Sampling()), 16, Tokenizer(byte_definition())))


@pytest.mark.parametrize("variant", ["qwen3", "gpt2"])
@pytest.mark.parametrize("prompt_length", [1, 16, 25])
def test_greedy_text_is_that_of_full_passes_over_a_sliding_window(variant, prompt_length):
    _, model = randomised(variant)
    text = torch.randint(VOCAB, (prompt_length,)).tolist()
    for _ in range(30):
        text.append(int(model(torch.tensor([text[-16:]]))[0, -1].argmax()))
    assert sampled(model, text[:prompt_length], 30, Sampling(temperature=0)) == text[prompt_length:]


def test_a_seed_fixes_the_text_and_the_global_generator_is_left_alone():
    _, model = randomised("qwen3")
    before = torch.get_rng_state()
    first, again, other = (sampled(model, [1], 20, Sampling(seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), before)
    assert first[0] not in sampled(model, [1], 200, Sampling(seed=1), suppressed=first[:1])


@pytest.mark.parametrize("wrap", [lambda model: model, Uncached])
@pytest.mark.parametrize("lengths", [(4, 4, 4), (2, 15, 9, 9)])
def test_prompts_together_get_what_each_gets_alone_as_they_stop_and_slide(wrap, lengths):
    _, model = randomised("qwen3")
    prompts = [torch.randint(VOCAB, (length,)).tolist() for length in lengths]
    alone = [sampled(model, prompt, 20, Sampling(0)) for prompt in prompts]
    stop = alone[-1][3]
    expected = [tokens[: tokens.index(stop)] if stop in tokens else tokens for tokens in alone]
    assert generate(wrap(model), prompts, Settings(20, Sampling(0), [stop]), 16) == expected


def test_prompts_of_one_length_share_each_call_and_each_draw():
    model = Uncached(randomised("gpt2")[1])
    sampler = Sampler(Sampling(seed=4))
    rows = torch.randint(VOCAB, (3, 2))
    found = generate(model, rows.tolist(), Settings(4, Sampling(seed=4)), 16)
    assert model.calls == [(3, 2), (3, 3), (3, 4), (3, 5)]
    for _ in range(4):
        rows = torch.cat([rows, sampler.sample(model(rows)[:, -1].detach())], dim=1)
    assert found == rows[:, 2:].tolist()


def test_a_reply_that_does_not_slide_ends_at_the_context():
    _, model = randomised("gpt2")
    replies = generate(model, [[1] * 14, [1] * 3], Settings(8, Sampling(0), slides=False), 16)
    assert list(map(len, replies)) == [3, 8]


def test_a_model_may_rule_out_tokens_with_minus_infinity():
    model = Uncached(randomised("gpt2")[1], lambda logits: logits.masked_fill(torch.arange(VOCAB) != 7, -math.inf))
    assert sampled(model, [1], 3, Sampling()) == [7, 7, 7]


def test_logits_that_are_not_finite_fail_a_sample_and_not_an_evaluation():
    model = Uncached(randomised("gpt2")[1], lambda logits: logits * math.nan)
    assert sampled(model, [1], 3, Sampling()) == []
    with pytest.raises(TrainkitError, match="not finite"):
        streamed(model)


def test_a_models_own_error_reaches_the_caller():
    model = Uncached(randomised("gpt2")[1], lambda logits: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sampled(model, [1], 3, Sampling())
    with pytest.raises(ZeroDivisionError):
        streamed(model)


@pytest.fixture
def compiled_models(monkeypatch):
    """Models of any size are compiled. Counts the copies."""
    made, init = [], CompiledModel.__init__
    monkeypatch.setattr("trainkit.inference.generate.COMPILE_FROM", 0)
    monkeypatch.setattr(CompiledModel, "__init__", lambda *given, **more: made.append(init(*given, **more)))
    return made


@pytest.mark.parametrize("variant", ["qwen3", "gpt2"])
def test_the_compiled_copy_generates_what_the_module_does_as_replies_slide(compiled_models, variant):
    config, model = randomised(variant)
    model = with_adapters(model, config.model_copy(update={"lora": Lora(rank=3)})).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.2)
    prompts = [torch.randint(VOCAB, (length,)).tolist() for length in (2, 15, 9, 30)]
    for switch in (nullcontext(), adapters_disabled(model)):
        with switch:
            found = generate(model, prompts, Settings(20, Sampling(0)), 16)
            assert found == generate(Uncached(model), prompts, Settings(20, Sampling(0)), 16)
    assert len(compiled_models) == 2


def test_a_generator_keeps_its_copy_until_the_weights_change_or_a_hook_is_added(compiled_models):
    _, model = randomised("qwen3")
    generator = Generator(model)

    def text(source):
        return "".join(source.stream([1], Settings(12, Sampling(0)), 16, Tokenizer(byte_definition())))

    before = text(generator)
    assert (text(generator), len(compiled_models)) == (before, 1)
    model.lm_head.weight.data.neg_()
    assert text(generator) == text(Generator(Uncached(model))) != before
    with model.lm_head.register_forward_hook(lambda _module, _inputs, logits: -logits):
        assert text(generator) == text(Generator(Uncached(model)))
    expected = text(generator)
    generator.take_weights()
    assert (text(generator), sum(map(torch.numel, model.parameters()))) == (expected, 0)


PROMPTS = [[1, 2, 3, 4, 5]] * 3 + [[1, 2, 3, 6]] * 2 + [[1, 2, 3, 7, 8, 9]]


@pytest.mark.parametrize("compile_from", [0, 10**9], ids=["compiled", "as a module"])
def test_a_repeated_prompt_is_computed_once_and_each_seed_gives_its_lone_reply(monkeypatch, compile_from):
    monkeypatch.setattr("trainkit.inference.generate.COMPILE_FROM", compile_from)
    model = randomised("qwen3")[1]
    settings = Settings(4, Sampling(1.0))
    lone = [Generator(model).complete([prompt], settings, 16, [seed])[0].tokens for seed, prompt in enumerate(PROMPTS)]
    embedded = []
    for owner in (CompiledModel, type(model)):
        forward = owner.forward
        counting = lambda own, tokens, *rest, forward=forward: embedded.append(tokens) or forward(own, tokens, *rest)  # noqa: E731
        monkeypatch.setattr(owner, "forward", counting)
    assert [reply.tokens for reply in Generator(model).complete(PROMPTS, settings, 16, range(6))] == lone
    assert len(set(map(tuple, lone))) > 3
    # The kernels also share [1, 2, 3], and compute each reply's last prompt token for its logits.
    prompt_tokens = 5 + 4 + 6 if compile_from else 3 + (2 + 1) + (3 + 2 + 3)
    assert sum(torch.as_tensor(tokens).numel() for tokens in embedded) == prompt_tokens + 6 * 3


def test_new_adapters_reach_the_compiled_copy_without_a_new_one(monkeypatch):
    monkeypatch.setattr("trainkit.inference.generate.COMPILE_FROM", 0)
    config, model = randomised("qwen3")
    model = with_adapters(model, config.model_copy(update={"lora": Lora(rank=2)}))
    generator, settings = Generator(model), Settings(8, Sampling(0))
    before = generator.complete(PROMPTS, settings, 16)
    compiled = generator._compiled
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    after = [reply.tokens for reply in generator.complete(PROMPTS, settings, 16)]
    assert after == generate(Uncached(model), PROMPTS, settings, 16) != [reply.tokens for reply in before]
    assert generator._compiled is compiled is not None
