"""A text file's encoding is never guessed: it comes from a byte-order mark or the config, or else is UTF-8."""

import codecs

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


def encoding_of(first_bytes: bytes, declared: str | None = None) -> str:
    """The codec to read a file with. It drops the mark, if there is one."""
    return next((codec for mark, codec in _MARKS if first_bytes.startswith(mark)), declared or "utf-8")
