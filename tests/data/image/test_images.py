import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainkit
from tests.helpers import labelled_task
from trainkit import InputError
from trainkit.data.image.augment import Augmentation
from trainkit.data.image.image_files import read_image

PIXELS = np.random.default_rng(0).integers(256, size=(20, 6, 5), dtype=np.uint8)
LABELS = np.array([2, 10] * 10, dtype=np.uint8)


def prepared(**keys):
    return labelled_task({"kind": "images", "val_fraction": 0.2} | keys)


def write_idx(name, array):
    Path(name).write_bytes(
        gzip.compress(struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes())
    )


def write_images(folder="images"):
    for number, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"{folder}/{label}/{number:02}.png")


def test_idx_and_npz_in_any_layout_give_the_inputs_worked_out_by_hand():
    write_idx("x.gz", PIXELS)
    write_idx("y.gz", LABELS)
    np.savez("plain.npz", x=PIXELS, y=LABELS)
    np.savez_compressed("last.npz", images=PIXELS[..., None] / 255, labels=LABELS[:, None].astype(float))
    np.savez("keras.npz", x_train=PIXELS[:, None], y_train=LABELS, x_test=PIXELS[:1], y_test=LABELS[:1])
    for data in [
        prepared(path="x.gz", labels="y.gz"),
        *(prepared(path=f"{name}.npz") for name in ("plain", "last", "keras")),
    ]:
        seen, val = PIXELS[data.train.rows].astype(float), np.arange(4)
        assert (data.head.labels, len(data.val)) == (["2", "10"], 4)
        np.testing.assert_allclose(
            data.val.inputs(val)[:, 0], (PIXELS[data.val.rows] - seen.mean()) / seen.std(), atol=1e-5
        )
        assert data.val.targets(val).tolist() == (LABELS[data.val.rows] == 10).tolist()


def test_a_folder_of_classes_takes_mixed_sizes_and_skips_what_is_not_an_image(capsys):
    write_images()
    Image.new("RGB", (50, 70), "grey").save("images/2/big.JPG")
    for stray in ("images/.DS_Store", "images/2/._00.png", "images/10/Thumbs.db", "images/README.txt"):
        Path(stray).write_text("stray")
    data = prepared(path="images")
    assert (len(data.train) + len(data.val), data.head.fitted.preprocessor.shape) == (21, [1, 6, 5])
    assert "1 file without an image extension, such as README.txt" in capsys.readouterr().err
    Image.new("RGB", (5, 6), "red").save("images/2/red.png")
    assert prepared(path="images", image_size=8).head.fitted.preprocessor.shape == [3, 8, 8]


def test_an_image_reads_as_a_viewer_shows_it_however_it_is_stored():
    upright, exif = Image.fromarray(PIXELS[0]), Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    upright.rotate(90, expand=True).save("turned.png", exif=exif)
    upright.convert("RGB").save("colour.bmp")
    upright.convert("P").save("palette.gif")
    Image.fromarray(PIXELS[0].astype(np.uint16) * 257).save("deep.png")
    Image.merge("LA", [Image.new("L", upright.size), Image.fromarray(255 - PIXELS[0])]).save("ink.png")
    for name in ("turned.png", "colour.bmp", "palette.gif", "deep.png", "ink.png"):
        assert read_image(Path(name), [1, 6, 5], {})[0].tolist() == PIXELS[0].tolist(), name


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda: Path("images/2/00.png").write_bytes(Path("images/2/00.png").read_bytes()[:50]),
            "00.png cannot be read",
        ),
        (lambda: Path("images/2/00.png").rename("images/loose.png"), "loose.png is in no class's folder"),
        (
            lambda: [Path("images", a).rename(f"images/{b}") for a, b in [("2", "train"), ("10", "test")]],
            "is in no class's folder",
        ),
        (lambda: Path("images/2/huge.pgm").write_bytes(b"P5 90000 90000 255 "), "Scale it down"),
    ],
)
def test_a_bad_folder_is_refused_with_the_cause(spoil, words):
    write_images()
    spoil()
    with pytest.raises(InputError, match=words):
        prepared(path="images")


def test_bad_arrays_are_refused_with_the_cause():
    write_idx("x.gz", PIXELS)
    write_idx("few.gz", LABELS[:3])
    Path("cut").write_bytes(gzip.decompress(Path("x.gz").read_bytes())[:-1])
    Path("huge").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 10**9, 10**9, 10**9))
    np.savez("pickle.npz", x=np.array([{}]), y=LABELS)
    np.savez("other.npz", a=PIXELS)
    cases = {
        "x.gz": "has no labels",
        "cut": "should hold 600 bytes",
        "huge": "the limit is",
        "few.gz": "Is it the labels",
    }
    for path, words in (cases | {"pickle.npz": "plain arrays", "other.npz": "It has: a"}).items():
        with pytest.raises(InputError, match=words):
            prepared(path=path)
    with pytest.raises(InputError, match="for 20 images"):
        prepared(path="x.gz", labels="few.gz")


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"), [("f", 1 / 255, 0), ("f", 4, -300), ("H", 16, 0), ("i", 1000, 5)]
)
def test_float_and_deep_pixels_on_any_scale_give_the_inputs_of_8_bit_ones(dtype, scale, offset, capsys):
    write_images()
    for path in Path("images").glob("*/*.png"):
        (folder := Path("deep", path.parent.name)).mkdir(parents=True, exist_ok=True)
        pixels = np.asarray(Image.open(path), float) * scale + offset
        Image.fromarray(pixels.astype(dtype)).save(folder / f"{path.stem}.tif")
    rows = np.arange(16)
    assert (prepared(path="deep").train.inputs(rows) == prepared(path="images").train.inputs(rows)).all()
    assert f"run from {offset:g} to {255 * scale + offset:g}" in capsys.readouterr().err


def test_an_image_on_another_scale_than_the_training_images_is_refused():
    Image.fromarray(PIXELS[0] / np.float32(255)).save("unit.tif")
    Image.fromarray(PIXELS[0].astype(np.float32)).save("bytes.tif")
    for name, white in (("unit.tif", 255), ("bytes.tif", 1)):
        with pytest.raises(InputError, match=f"takes 0 as black and {white} as white"):
            read_image(Path(name), [1, 6, 5], {"float": [0, white]})


def test_white_strokes_on_a_transparent_ground_stay_visible():
    Image.merge("LA", [Image.new("L", (5, 6), 255), Image.fromarray(PIXELS[0])]).save("chalk.png")
    assert read_image(Path("chalk.png"), [1, 6, 5], {})[0].tolist() == PIXELS[0].tolist()


def test_train_and_val_folders_are_the_splits():
    write_images("images/train")
    write_images("images/val")
    Path("images/val/2/00.png").unlink()
    data = prepared(path="images")
    assert (len(data.train), len(data.val), data.head.labels) == (20, 19, ["2", "10"])


def test_an_augmentation_does_what_it_names():
    pixels = PIXELS[:3].astype(np.float32)
    flips = {Augmentation(["flip"], seed)(pixels).tobytes() for seed in range(20)}
    assert flips == {pixels.tobytes(), pixels[:, :, ::-1].tobytes()}
    large = np.arange(10_000, dtype=np.float32).reshape(1, 100, 100)
    for crop in (Augmentation(["crop"], seed)(large) for seed in range(20)):
        top, left = divmod(int(crop[0, 0, 0]), 100)
        assert 5900 < crop.size < 10_000 and (crop == large[:, top:, left:][:, : crop.shape[1], : crop.shape[2]]).all()
    assert 0 < abs(Augmentation(["color"], 0)(pixels).mean() / pixels.mean() - 1) <= 0.25


def test_the_built_in_cnn_is_augmented_and_resumes_exactly():
    config = {"data": {"kind": "images", "path": "images"}, "model": {"kind": "cnn"}, "train": {"steps": 6, "batch": 8}}
    write_images()
    plain, augmented = trainkit.train(config), trainkit.train(config, {"data.augment": True})
    resumed = trainkit.resume(trainkit.train(config, {"data.augment": True}, stop_at=3))
    assert resumed.weights_sha256 == augmented.weights_sha256 != plain.weights_sha256
