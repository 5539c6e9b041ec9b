"""Objects from JSON Lines or from one JSON array, and checks of their fields."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError, suggestion
from trainkit.data.io.text_files import MAX_LINE, open_text, refuse_nul

MAX_ARRAY = 1_000_000_000  # characters in a JSON array, which is read whole


def json_objects(path: Path, encoding: str | None, example: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object with its place, whichever of the two forms the file has."""
    with open_text(path, encoding) as file:
        start = "".join(file.read(4096).split())
    return _array_objects(path, encoding) if start.startswith(("[{", "[]")) else json_lines(path, encoding, example)


def _array_objects(path: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    with open_text(path, encoding) as file:
        text = file.read(MAX_ARRAY + 1)
    if len(text) > MAX_ARRAY:
        raise InputError(f"{path} is a JSON array of over 1 GB. Make it JSON Lines: jq -c '.[]' {path.name}")
    try:
        records = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        problem = getattr(error, "msg", "too deep")
        raise InputError(f"{path}:{line} is not valid JSON ({problem}). It should be one array of objects.") from None
    for number, record in enumerate(records, start=1):
        if not isinstance(record, dict):
            raise InputError(f"{path}, record {number} is not an object. The file should be one array of objects.")
        yield f"{path}, record {number}", record


def json_lines(path: Path, encoding: str | None, example: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's place (`path:line`) and its object. `example` shows what a line should look like."""
    shape = f"Each line should be one object, like {example}."
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), start=1):
            place = f"{path}:{number}"
            if len(line) > MAX_LINE:
                raise InputError(f"{place} is longer than {MAX_LINE:,} characters. Split the document.")
            refuse_nul(line, path)
            line = line.lstrip("\ufeff").strip()  # joined files leave a byte-order mark inside
            if not line:
                continue
            if number == 1 and line[0] == "[" and line[1:].lstrip()[:1] in ("", "{"):
                raise InputError(
                    f"{place} starts one JSON array, and not JSON Lines. {shape} `jq -c '.[]'` converts it."
                )
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{place} is not valid JSON ({getattr(error, 'msg', 'too deep')}). {shape}") from None
            if not isinstance(record, dict):
                raise InputError(f"{place} is not an object. {shape}")
            yield place, record


def field_of(record: dict[str, Any], name: str, place: str, example: str) -> Any:
    if name not in record:
        near = suggestion(name, record, "Is it")
        raise InputError(f'{place} has no "{name}" field.{near} Each line should be one object, like {example}.')
    return record[name]


def checked_text(text: Any, name: str, place: str) -> str:
    """A JSON value that should be text, with "\\n" for its line ends."""
    if not isinstance(text, str):
        raise InputError(f'{place}: "{name}" is {json.dumps(text)[:40]}, not a string.')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} holds a lone surrogate, {text[error.start]!a}. Fix or remove it.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
