import errno
import itertools
import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import Crash, Saboteur, flip_byte
from trainkit import InputError, TrainkitError
from trainkit.runs.checkpoints.checkpoint import Binding
from trainkit.runs.checkpoints.store import Store

BINDING = Binding("model", "labels")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "checkpoints", BINDING)


def save(store, step, score=None, keep="all"):
    def write(folder):
        (folder / "model.safetensors").write_bytes(b"weights of %d" % step)
        (folder / "optimizer.safetensors").write_bytes(b"moments")

    checkpoint = store.save(step, write, {"score": score}, "data")
    store.prune(keep)
    return checkpoint


def steps(checkpoints):
    return [checkpoint.step for checkpoint in checkpoints]


def test_pruning_orders_by_number_and_spares_the_best(store):
    for step, score in [(9700, 3.0), (9800, 1.0), (9900, 2.0), (10000, 2.0), (10100, None)]:
        save(store, step, score, keep=2)
    assert steps(store.checkpoints()) == [9800, 10000, 10100]
    assert (store.find("best").step, store.find("current").step) == (9800, 10100)


def test_after_a_rollback_the_new_lineage_counts_and_nothing_set_aside_is_deleted(store):
    for step, score in [(100, 3.0), (400, 2.0), (700, 1.0)]:
        save(store, step, score)
    store.move_to(store.find(100))
    for step, score in [(200, 2.5), (300, 2.6), (400, 2.7), (500, 2.8)]:
        newest = save(store, step, score, keep=2)
    assert steps(store.lineage()) == [500, 400, 200]
    assert (store.find("best").step, store.find(400).sequence, newest.sequence) == (200, 6, 7)
    assert steps(store.checkpoints()) == [400, 700, 200, 400, 500]
    with pytest.raises(InputError, match=r"200, 400, 500.*000003-step700"):
        store.find(700)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), Crash()], ids=["error", "crash"])
@pytest.mark.parametrize("earlier", [0, 2])
def test_a_failure_at_any_file_operation_of_a_save_loses_nothing(store, monkeypatch, error, earlier):
    outcomes = set()
    for fail_at in itertools.count(1):
        shutil.rmtree(store.path, ignore_errors=True)
        for step in range(1, earlier + 1):
            save(store, step)
        acknowledged = False
        with monkeypatch.context() as patch:
            saboteur = Saboteur(patch, fail_at, error)
            try:
                save(store, earlier + 1, keep=1)
                acknowledged = True
            except type(error):
                pass
        assert not store.pointer_is_damaged()
        assert all(not checkpoint.problems(BINDING) for checkpoint in store.checkpoints())
        store.recover()
        step = store.current().step if store.current() else 0
        assert step in ([earlier + 1] if acknowledged else [earlier, earlier + 1])
        outcomes.add(step)
        last = save(store, 9, keep=1)
        assert sorted(path.name for path in store.path.iterdir()) == [last.name, "CURRENT"]
        if not saboteur.struck:
            break
    assert fail_at > 15
    assert outcomes == {earlier, earlier + 1}


def test_a_flip_of_any_byte_of_the_receipt_is_noticed(store):
    checkpoint = save(store, 1)
    receipt = checkpoint.path / "receipt.json"
    for position in range(receipt.stat().st_size):
        flip_byte(receipt, position)
        assert checkpoint.problems(BINDING), position
        flip_byte(receipt, position)
    assert not checkpoint.problems(BINDING)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "checkpoint.json", "receipt.json"])
def test_damage_after_a_rollback_falls_back_along_the_current_lineage(store, name):
    first = save(store, 100)
    save(store, 200)
    store.move_to(first)
    (save(store, 250).path / name).write_bytes(b"")
    assert store.recover() == first
    assert save(store, 250).name == "000004-step250"
    assert (store.path / "000003-step250.damaged").is_dir()


@pytest.mark.parametrize("pointer", [b"", b"../../elsewhere", b"\xff\xfe", None])
def test_a_damaged_pointer_is_reported_and_the_newest_checkpoint_taken(store, capsys, pointer):
    newest = [save(store, step) for step in (1, 2)][-1]
    (store.path / "CURRENT").unlink() if pointer is None else (store.path / "CURRENT").write_bytes(pointer)
    assert store.recover() == newest
    assert "CURRENT is missing or damaged" in capsys.readouterr().err


def test_a_checkpoint_of_another_model_or_tokenizer_is_refused(store):
    checkpoint = save(store, 1)
    with pytest.raises(TrainkitError, match="another model"):
        checkpoint.check(Binding("other", "labels"))
    with pytest.raises(TrainkitError, match="another tokenizer"):
        checkpoint.check(Binding("model", "other"))


@pytest.mark.parametrize("name", ["../CURRENT", "/outside", "link"])
def test_a_path_that_leaves_the_checkpoint_is_refused(store, name):
    checkpoint = save(store, 1)
    (checkpoint.path / "link").symlink_to(store.path / "CURRENT")
    receipt = checkpoint.receipt()
    receipt["files"][name] = "0" * 64
    Path(checkpoint.path, "receipt.json").write_text(json.dumps(receipt))
    with pytest.raises(TrainkitError, match="outside the checkpoint"):
        checkpoint.check(BINDING)


def test_a_reader_whose_checkpoint_is_pruned_takes_the_next(store):
    save(store, 1)

    def load(checkpoint):
        if checkpoint.step == 1:
            save(store, 2, keep=1)
        return (checkpoint.path / "model.safetensors").read_bytes()

    assert store.read("current", load) == b"weights of 2"


def test_a_pruned_checkpoint_is_not_read_as_one_without_a_tokenizer(store):
    save(store, 1)

    def load(checkpoint):
        if checkpoint.step == 1:
            save(store, 2, keep=1)
        return checkpoint.step, checkpoint.assets()

    assert store.read("current", load)[0] == 2


def test_a_reader_that_a_save_overtakes_finds_no_damage(store, monkeypatch):
    save(store, 1, keep=1)
    reader = Store(store.path)

    def overtaken():
        monkeypatch.undo()
        save(store, 2, keep=1)
        return reader.checkpoints()

    monkeypatch.setattr(reader, "checkpoints", overtaken)
    assert not reader.pointer_is_damaged()
