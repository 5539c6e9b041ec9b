"""The example configs: the repository's configs/ folder, which the wheel carries inside the package."""

from pathlib import Path

from trainkit.base import files

_PACKAGE = Path(__file__).parents[1]


def examples_folder() -> Path:
    packaged = _PACKAGE / "example_configs"
    return packaged if packaged.is_dir() else _PACKAGE.parent / "configs"


def purposes() -> dict[str, str]:
    """For each example's file name, what it is for: the comment on its first line."""
    first_lines = {path.name: path.read_text("utf-8").partition("\n")[0] for path in examples_folder().glob("*.yaml")}
    return {name: line.removeprefix("# ") for name, line in sorted(first_lines.items())}


def write_examples(target: Path) -> tuple[list[Path], list[Path]]:
    """Copy the examples, overwriting nothing. Returns the files written, and those that were already there."""
    files.make_folder(target)
    written: list[Path] = []
    kept: list[Path] = []
    for example in sorted(path for path in examples_folder().iterdir() if path.is_file()):
        path = target / example.name
        if path.exists():
            kept.append(path)
        else:
            files.write_bytes(path, example.read_bytes())
            written.append(path)
    return written, kept
