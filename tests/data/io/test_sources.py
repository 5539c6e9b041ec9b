from pathlib import Path

import pytest

from trainkit import InputError
from trainkit.data.io.sources import gather
from trainkit.data.text.documents import BREAK, read_text


def test_a_folder_or_glob_is_read_in_order_without_its_clutter(tmp_path):
    folder = tmp_path / "my [texts]"
    for name in ["b.txt", "a.txt", "sub/c.md", ".DS_Store", ".git/x", "Thumbs.db", "a.txt~", "__MACOSX/a.txt"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "sub/loop").symlink_to(folder)
    assert (
        "".join(read_text([file.path for file in gather(str(folder), "path")], None))
        == f"a.txt{BREAK}b.txt{BREAK}sub/c.md"
    )
    assert [file.name for file in gather(str(folder / "*.txt"), "path")] == ["a.txt", "b.txt"]


def test_a_missing_file_is_named_with_its_nearest_neighbour(tmp_path):
    Path("input.txt").touch()
    with pytest.raises(InputError, match=r"imput\.txt\. Did you mean input\.txt"):
        gather(str(tmp_path / "imput.txt"), "path")
