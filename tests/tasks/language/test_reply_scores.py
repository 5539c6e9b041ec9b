import random

import pytest

from tests.helpers import prose
from trainkit.tasks.language.reply_scores import chrf, reference_scores, suitable_scores

REFERENCE = '{"date": "9th", "people": 2, "name": {"first": "Ji"}}'


@pytest.mark.parametrize(
    ("reply", "exact", "valid", "fields"),
    [
        (REFERENCE, 1, 1, 1),
        ('\n{"name":{"first":"Ji"},"people":2.0,"date":"9th"} ', 1, 1, 1),
        (f"<think>\nhm\n</think>\n\n{REFERENCE}", 1, 1, 1),
        ('{"date": "9th", "people": "2", "name": {"first": "Ji"}}', 0, 1, 2 / 3),
        ('{"date": "9th"}', 0, 1, 1 / 3),
        ('{"date": "9th", "people": 2, "name": {"first": "Ji", "last": "Li"}}', 0, 1, 3 / 4),
        ("{}", 0, 1, 0),
        (f"```json\n{REFERENCE}\n```", 0, 0, 0),
        (REFERENCE[:-1], 0, 0, 0),
        ('{"people": NaN}', 0, 0, 0),
        ("2", 0, 0, 0),
        ("[" * 100_000, 0, 0, 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_json_is_compared_by_its_values(reply, exact, valid, fields):
    scores = reference_scores(reply, REFERENCE)
    assert (scores["exact_match"], scores["valid_json"], scores["json_fields"]) == (exact, valid, fields)


@pytest.mark.parametrize(("reply", "reference"), [("[true]", "[1]"), ("[9007199254740993]", "[9007199254740992]")])
def test_json_values_that_python_confuses_differ(reply, reference):
    assert reference_scores(reply, reference)["exact_match"] == 0


def test_text_matches_only_as_it_is_written():
    assert [reference_scores(reply, "Oslo")["exact_match"] for reply in (" Oslo\n", "oslo", "Oslo.")] == [1, 0, 0]


def test_the_scores_suit_the_references():
    assert suitable_scores(["{}", "[1]", "no"]) == ["exact_match", "valid_json", "json_fields", "chrf"]
    assert suitable_scores(["12", "true", "{}"]) == ["exact_match", "chrf"]
    assert suitable_scores([None]) == []


def test_chrf_of_a_case_worked_by_hand():
    """Of 1-grams and 2-grams, the precisions are 1 and 1, and the recalls 2/4 and 1/3."""
    recall = (2 / 4 + 1 / 3) / 2
    assert chrf("東京", "東京 大学") == pytest.approx(5 * recall / (4 + recall))
    assert (chrf("", "a"), chrf("b", "a"), chrf("a b", "ab")) == (0, 0, 1)


@pytest.mark.slow
def test_chrf_is_sacrebleus():
    import sacrebleu

    draws = random.Random(0)
    for seed in range(200):
        reply, reference = (prose(20, seed + side)[: draws.randint(1, 60)] for side in (0, 1000))
        assert 100 * chrf(reply, reference) == pytest.approx(sacrebleu.sentence_chrf(reply, [reference]).score)
