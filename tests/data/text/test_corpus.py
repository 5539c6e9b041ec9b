import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import flip_byte, prose, run_process, strict_json
from trainkit import InputError
from trainkit.config.load import load_config
from trainkit.data.datasets import gather_all
from trainkit.data.text.corpus import prepare_corpora


def corpus(**keys):
    data = load_config({"data": keys}).data
    return prepare_corpora(data, gather_all(data))[""]


def ids(split):
    return np.concatenate(list(split.tokens.pieces())).tolist()


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_validation_is_the_tail_of_the_text(tokenizer):
    text = prose()
    Path("a.txt").write_text(text, encoding="utf-8")
    made, cut = corpus(path="a.txt", tokenizer=tokenizer), int(len(text) * 0.9)
    assert (made.tokenizer.decode(ids(made.train)), made.tokenizer.decode(ids(made.val))) == (text[:cut], text[cut:])
    assert made.val.text_bytes == len(text[cut:].encode())


def test_bpe_learns_nothing_from_the_validation_split():
    Path("a.txt").write_text("hello " * 900 + "zzzzz " * 100)
    vocabulary = corpus(path="a.txt", tokenizer="bpe", vocab_size=400).tokenizer.backend.get_vocab()
    assert "Ġhello" in vocabulary
    assert not any("zz" in token for token in vocabulary)


def test_documents_are_separated_by_end_of_text():
    Path("docs").mkdir()
    Path("docs/1.txt").write_text("ab")
    Path("docs/2.jsonl").write_text('{"text": "b"}\n{"text": "a"}\n')
    Path("val.txt").write_text("c")
    made = corpus(path="docs", val_path="val.txt")
    assert (ids(made.train), ids(made.val)) == ([0, 1, 3, 1, 3, 0], [2])


def test_the_cache_goes_by_content_and_repairs_itself(capsys):
    Path("a.txt").write_text("abcdefghij" * 10)
    Path("b.txt").write_text("abcdefghij" * 10)
    first = corpus(path="a.txt")
    path, expected = first.train.tokens.path, ids(first.train)
    inode = path.stat().st_ino
    assert corpus(path="b.txt").train.tokens.path.stat().st_ino == inode
    times = Path("a.txt").stat()
    Path("a.txt").write_text("jihgfedcba" * 10)
    os.utime("a.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert ids(corpus(path="a.txt").train) == [9 - token for token in expected]
    flip_byte(path)
    assert ids(corpus(path="b.txt").train) == expected
    assert "damaged" in capsys.readouterr().err


def test_the_locale_does_not_change_the_tokens(tiny, cli):
    expected = Path(cli("prepare", tiny, "--json").json["train_bin"]).read_bytes()
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TRAINKIT_DATA": "other"}
    done = run_process("prepare", tiny, "--json", env=os.environ | ascii_only)
    assert Path(strict_json(done.stdout)["train_bin"]).read_bytes() == expected


def test_nanogpt_bins_are_taken_from_their_folder_and_checked():
    Path("bins").mkdir()
    np.array([0, 5, 64], dtype="<u2").tofile("bins/train.bin")
    np.array([1, 2], dtype="<u2").tofile("bins/val.bin")
    made = corpus(kind="tokens", path="bins")
    assert (ids(made.train), ids(made.val), made.tokenizer.vocab_size) == ([0, 5, 64], [1, 2], 65)
    assert made.tokenizer.decode([5, 64]) == "5 64"
    with pytest.raises(InputError, match=r"train\.bin: token 2 has the id 64, outside the vocabulary of 64"):
        corpus(kind="tokens", path="bins/train.bin", val_path="bins/val.bin", vocab_size=64)


def test_one_bin_is_split_at_its_tail_and_read_with_its_tokenizer():
    np.array(list("é".encode() * 50), dtype="<u2").tofile("a.bin")
    made = corpus(kind="tokens", path="a.bin", tokenizer="byte")
    assert (len(made.train.tokens), made.tokenizer.decode(ids(made.val)), made.val.text_bytes) == (90, "é" * 5, 10)


def test_text_with_the_wrong_hash_or_no_content_is_refused():
    Path("a.txt").touch()
    with pytest.raises(InputError, match="holds no text"):
        corpus(path="a.txt")
    with pytest.raises(InputError, match=r"e3b0c442.*data\.sha256"):
        corpus(path="a.txt", sha256="f" * 64)


def test_processes_that_prepare_at_once_agree(tiny):
    command = [sys.executable, "-m", "trainkit", "prepare", tiny, "data.tokenizer=bpe", "--json"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0, 0, 0]


def test_tiny_shakespeare_is_split_as_nanogpt_splits_it(shared_data):
    made = corpus(path=shared_data / "tinyshakespeare.txt")
    assert (len(made.train.tokens), len(made.val.tokens), made.tokenizer.vocab_size) == (1_003_854, 111_540, 66)
    assert ids(made.train)[:5] == [18, 47, 56, 57, 58]
