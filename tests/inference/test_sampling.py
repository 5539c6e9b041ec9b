import pytest
import torch

from trainkit import InputError
from trainkit.inference.sampling import Sampler, Sampling, probabilities


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 99}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
    ],
)
def test_the_distribution_is_as_worked_out_by_hand(options, expected):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()
    assert probabilities(logits, Sampling(**{"temperature": 1} | options))[0].tolist() == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("options", [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": 0}, {"top_p": 0}])
def test_settings_out_of_range_are_refused(options):
    with pytest.raises(InputError):
        Sampling(**options)


def test_tokens_are_sampled_as_often_as_they_should_be_and_rounding_changes_none():
    expected = torch.tensor([0.6, 0.3, 0.1, 0.0])
    counts = Sampler(Sampling(1)).sample(expected.log().expand(20_000, -1)).flatten().bincount(minlength=4)
    assert (counts / 20_000).tolist() == pytest.approx(expected.tolist(), abs=0.012) and not counts[3]
    logits, rounding = torch.randn(2, 100, 50_000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(Sampler(Sampling(1)).sample(logits), Sampler(Sampling(1)).sample(logits + 1e-3 * rounding))


@pytest.mark.parametrize(
    "options", [{"top_p": 0.75}, {"top_p": 0.3, "top_k": 20}, {"top_p": 1e-60}, {"min_p": 0.3, "top_p": 0.9}]
)
def test_the_cpus_nucleus_without_a_sort_is_the_sorted_one(options):
    logits, sampling = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)), Sampling(1, **options)
    shares = Sampler(sampling).sample(logits.expand(20_000, -1)).flatten().bincount(minlength=40) / 20_000
    expected = probabilities(logits, sampling)[0]
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.012, rtol=0)


@pytest.mark.parametrize("top_p", [0.4, 0.95])
def test_min_p_gives_the_distribution_of_transformers_warpers(top_p):
    import transformers

    expected = logits = torch.randn(3, 200, generator=torch.Generator().manual_seed(0))
    warpers = (
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(0.1),
    )
    for warper in warpers:
        expected = warper(None, expected)
    torch.testing.assert_close(probabilities(logits, Sampling(0.7, top_p=top_p, min_p=0.1)), expected.softmax(-1))
