"""Word and character error rates, as jiwer counts them."""

import re
import unicodedata

from trainkit.base.extras import import_extra

NORMALISATION = "NFC, lower case, apostrophes removed, other punctuation as a space; diacritics and digits are kept"
_WITHIN_WORDS = re.compile(r"['\u2019\u00ad]|(?<=\d)[.,](?=\d)")  # as in don't and 1,000


def normalised(text: str) -> str:
    letters = _WITHIN_WORDS.sub("", unicodedata.normalize("NFC", text.lower()))
    return " ".join("".join(" " if unicodedata.category(one).startswith("P") else one for one in letters).split())


def error_sums(references: list[str], hypotheses: list[str]) -> dict[str, int]:
    """Edits and reference lengths. A rate is one division of these sums over the whole set."""
    jiwer = import_extra("jiwer", "speech", "The word error rate")
    sums = {}
    texts = list(map(normalised, references)), list(map(normalised, hypotheses))
    for unit, counts in (("word", jiwer.process_words(*texts)), ("character", jiwer.process_characters(*texts))):
        sums[f"{unit}_errors"] = counts.substitutions + counts.deletions + counts.insertions
        sums[f"{unit}s"] = counts.hits + counts.substitutions + counts.deletions
    return sums
