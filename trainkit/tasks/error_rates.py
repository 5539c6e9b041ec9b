"""Word and character error rates, as jiwer counts them."""

import unicodedata

from trainkit.base.extras import import_extra

NORMALISATION = "NFC, lower case, punctuation removed, spaces collapsed; diacritics and digits are kept"


def normalised(text: str) -> str:
    kept = (letter for letter in text.lower() if not unicodedata.category(letter).startswith("P"))
    return " ".join(unicodedata.normalize("NFC", "".join(kept)).split())


def error_sums(references: list[str], hypotheses: list[str]) -> dict[str, int]:
    """Edits and reference lengths. A rate is one division of these sums over the whole set."""
    jiwer = import_extra("jiwer", "speech", "The word error rate")
    sums = {}
    texts = list(map(normalised, references)), list(map(normalised, hypotheses))
    for unit, counts in (("word", jiwer.process_words(*texts)), ("character", jiwer.process_characters(*texts))):
        sums[f"{unit}_errors"] = counts.substitutions + counts.deletions + counts.insertions
        sums[f"{unit}s"] = counts.hits + counts.substitutions + counts.deletions
    return sums
