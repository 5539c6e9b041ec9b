"""Numbers as people read them."""

import re


def size(byte_count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:,.1f} TB"


def count(number: float) -> str:
    for unit in ("", "k", "M"):
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:,.1f}B"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def with_article(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeiou" else f"a {noun}"


def parse_size(text: str) -> int | None:
    """Bytes from "2GB", "1.5 GiB" or "500M". None if invalid, or if it is under 10,000 and has no unit."""
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmgt])(i?))?(b?)", text.strip().lower())):
        return None
    amount = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    return int(amount) if 1 <= amount < 2**60 and (found[2] or found[4] or amount >= 10_000) else None


def number(value: float, decimals: int = 4) -> str:
    """With an exponent if it would otherwise be too long to read."""
    return f"{value:.{decimals}f}" if abs(value) < 1e9 else f"{value:.3g}"


def significant(value: float) -> str:
    """Four significant digits, and all the digits before the point."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
