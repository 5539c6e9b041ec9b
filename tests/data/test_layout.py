"""Folders of images as people have them: every photo is read, and only a class becomes a class."""

import io
import tracemalloc
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

import trainkit
from trainkit import InputError
from trainkit.config.load import load_config
from trainkit.experiment.build import prepare_task
from trainkit.experiment.inputs import new_inputs

COLOURS = {"red": (220, 20, 20), "green": (20, 220, 20)}
CONFIG = {"data": {"kind": "images", "path": "set"}, "train": {"steps": 30}, "device": "cpu"}


def write(pattern, count=6, colours=COLOURS):
    """Returns the names. `pattern` may have {c} for the colour, and {n} for the number."""
    pillow_heif.register_heif_opener()
    names = {}
    for colour in colours:
        for number in range(count):
            path = Path("set", pattern.format(c=colour, n=number))
            path.parent.mkdir(parents=True, exist_ok=True)
            noise = np.random.default_rng(list(str(path).encode())).integers(-20, 20, (16, 16, 3))
            Image.fromarray((noise + COLOURS[colour]).astype(np.uint8)).save(path)
            names[path.name] = colour
    return names


def table(path, names, header="file_name,label"):
    Path("set", path).write_text(header + "\n" + "".join(f"{name},{label}\n" for name, label in names.items()))


def prepared(*keys):
    inputs = new_inputs(load_config(CONFIG, keys))
    return inputs.config.data, prepare_task(inputs)[1].task


@pytest.mark.parametrize("suffix", ["HEIC", "avif", "jp2"])
def test_a_class_in_another_format_is_read(suffix):
    write("{c}/{n}.jpg", colours=["red"])
    write("{c}/{n}." + suffix, colours=["green"])
    result = trainkit.train(CONFIG)
    Path(f"set/green/0.{suffix}").rename("misnamed.jpg")
    assert trainkit.load(result).predict("misnamed.jpg")[0]["label"] == "green"


@pytest.mark.parametrize("name", ["blue/1.xyz", "red/9.CR2"])
def test_a_photo_that_cannot_be_read_is_refused_but_not_beside_its_jpeg(name):
    write("{c}/{n}.jpg")
    for harmless in ("red/0.CR2", "red/1.MOV", "notes/a.txt"):
        Path("set", harmless).parent.mkdir(exist_ok=True)
        Path("set", harmless).write_text("x")
    assert prepared()[1].head.labels == ["green", "red"]
    Path("set", name).parent.mkdir(exist_ok=True)
    Path("set", name).write_text("x")
    with pytest.raises(InputError, match=f"1 file in no image format.*{name}"):
        prepared()


@pytest.mark.parametrize(
    ("patterns", "val"),
    [
        (["download/data/{c}/{n}.png"], None),
        (["seg_train/seg_train/{c}/{n}.png", "seg_val/seg_val/{c}/{n}.png", "seg_pred/{c}{n}.png"], "seg_val"),
        (["Training/{c}/{n}.png", "test/{c}{n}.png"], None),
        (["{c}/train/{n}.png", "{c}/test/{n}.png"], None),
        (["{c}/patient_{n}/1.png"], None),
    ],
)
def test_wrappers_and_splits_are_no_classes(patterns, val):
    for pattern in patterns:
        write(pattern)
    data, task = prepared()
    assert task.head.labels == ["green", "red"] and data.test_path is None
    assert (data.val_path and Path(data.val_path).name) == val


def test_train_may_be_a_class():
    write("train/{n}.png", colours=["red"])
    write("car/{n}.png", colours=["green"])
    assert prepared()[1].head.labels == ["car", "train"]


@pytest.mark.parametrize("folder", ["unlabeled", "images", "100APPLE"])
def test_a_folder_that_looks_like_no_class_is_refused(folder):
    write("{c}/{n}.png")
    write(folder + "/{c}{n}.png")
    with pytest.raises(InputError, match=f"'{folder}'.*data.class_level=1"):
        prepared()
    assert folder in prepared("data.class_level=1")[1].head.labels


def test_two_levels_that_could_each_be_the_classes_are_asked_about():
    write("2023/{c}/{n}.png")
    write("2024/{c}/{n}.png")
    with pytest.raises(InputError, match="class_level=1 for 2023, 2024, or data.class_level=2 for green, red"):
        prepared()
    assert prepared("data.class_level=2")[1].head.labels == ["green", "red"]


@pytest.mark.parametrize(
    ("pattern", "name", "path"),
    [
        ("{c}{n}.png", "metadata.csv", "set"),
        ("{c}{n}.png", "mine.csv", "set/mine.csv"),
        ("images/{c}{n}.png", "labels.csv", "set"),
        ("part{n}/{c}{n}.png", "metadata.csv", "set"),
        ("train/{c}{n}.png", "train.csv", "set"),
    ],
)
def test_a_table_gives_the_labels(pattern, name, path, cli):
    table(name, names := write(pattern))
    table("sample_submission.csv", dict.fromkeys(names, "red"))
    result = trainkit.train(CONFIG, data=path)
    assert trainkit.load(result).labels == ["green", "red"]
    assert cli("eval", "--data", "set", "--json").json["val_acc"] == 1


def test_a_table_gives_numbers_and_groups(cli):
    names = write("{c}{n}.png", 15)
    cells = {name: f"{(colour == 'red') * 40 + n / 10},P{n % 10}" for n, (name, colour) in enumerate(names.items())}
    table("metadata.csv", cells, "file_name,age,patient_id")
    ran = trainkit.train(CONFIG, ["train.steps=100"], label="age")
    assert ran.figures["val_r2"] > 0.9 and '"group"' in Path(ran.run_dir, "data/split.json").read_text()
    assert trainkit.load(ran).predict("set/red0.png")[0]["value"] == pytest.approx(41, abs=6)
    cli("eval", "--report", "report.html")
    cli("export", "--out", "out")


@pytest.mark.parametrize("name", ["dinov2", "resnet"])
def test_a_backbone_sees_the_whole_picture_and_so_does_its_export(finetune, name):
    import transformers

    result = finetune(name)
    trainkit.export(result, "out")
    wide = Image.new("RGB", (400, 40))
    wide.paste("white", (0, 0, 30, 40))
    wide.save("wide.png")
    ours = trainkit.load(result).preprocessor.encode_values([Path("wide.png")], ["wide"])[0]
    assert (ours[:, :, 0] > ours[:, :, 8] + 1).all()
    theirs = transformers.AutoImageProcessor.from_pretrained("out", backend="pil")(wide, return_tensors="np")
    np.testing.assert_allclose(ours, theirs["pixel_values"][0], atol=1e-5)


@pytest.mark.parametrize("size", [(19_200, 1), (1, 19_200)])
def test_a_thin_picture_takes_little_memory_in_a_model_that_crops(tiny_model, size):
    model = trainkit.load(tiny_model("vit"))
    Image.new("RGB", size).save(file := io.BytesIO(), "PNG")
    model.predict([file])
    tracemalloc.start()
    model.predict([file])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3_000_000


def test_prepare_shows_images_as_the_model_gets_them(cli):
    write("{c}/{n}.png")
    Path("a.yaml").write_text("data: {kind: images, path: set}")
    facts = cli("prepare", "a.yaml", "--show", 2, "--json").json
    assert [row["label"] for row in facts["shown"]] == ["green", "red"]
    sheet = np.asarray(Image.open(facts["images"]))
    assert np.array_equal(sheet[:224:14, :224:14], np.asarray(Image.open(facts["shown"][0]["file"])))
    assert "images.png" in cli("prepare", "a.yaml", "--show", 2).out
