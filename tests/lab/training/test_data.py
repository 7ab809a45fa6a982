import gzip
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from abnkit.lab.common.errors import InputError
from abnkit.lab.data import folder, idx, load_data
from abnkit.lab.training import run
from abnkit.lab.training.loop import draw_moves, moved

CPU = torch.device("cpu")
IMAGES = "train-images-idx3-ubyte"


def idx_bytes(tensor):
    header = struct.pack(f">2x2B{tensor.dim()}I", 8, tensor.dim(), *tensor.shape)
    return header + tensor.to(torch.uint8).numpy().tobytes()


def write_idx(place, name="{}-{}-idx{}-ubyte", pack=bytes):
    place.mkdir(parents=True, exist_ok=True)
    images = torch.randint(256, (6, 5, 4), dtype=torch.uint8)
    for split, rows in (("train", slice(4)), ("t10k", slice(4, 6))):
        for kind, values in (("images", images[rows]), ("labels", torch.arange(6)[rows] % 3)):
            (place / name.format(split, kind, values.dim())).write_bytes(pack(idx_bytes(values)))
    return images.unsqueeze(1)


def write_classes(place, count=5, **colours):
    for name, colour in colours.items():
        (place / name).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (9 + number, 12), colour).save(place / name / f"{number}.png")


def everything(data, split):
    return data.batch(split, torch.arange(len(split)), CPU)


def test_digits_are_split_by_class_and_standardised():
    data = load_data("digits")
    assert (len(data.train), len(data.test), data.channels) == (1435, 362, 1)
    assert data.test.labels.bincount().min() >= 35
    train, test = (everything(data, split)[0] for split in (data.train, data.test))
    assert abs(train.mean()) < 0.05 and abs(train.std() - 1) < 0.05
    assert torch.cdist(test.flatten(1), train.flatten(1)).min() > 0.1
    assert everything(data.at(12), data.test)[0].shape == (362, 1, 12, 12)


@pytest.mark.parametrize(
    ("subfolder", "name", "pack"),
    [
        ("", "{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("", "{}-{}-idx{}-ubyte.gz", bytes),
        ("", "{}-{}.idx{}-ubyte", bytes),
        ("FashionMNIST/raw", "{}-{}-idx{}-ubyte", bytes),
    ],
)
def test_idx_files_as_people_have_them(tmp_path, subfolder, name, pack):
    images = write_idx(tmp_path / subfolder, name, pack)
    data = load_data("fashion-mnist", tmp_path)
    assert torch.equal(torch.cat([data.train.images, data.test.images]), images)
    assert (data.classes, data.train.labels.tolist()) == (3, [0, 1, 2, 0])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda good: good[:-1], "announces 80 bytes, and 79 follow"),
        (lambda good: good + b"\n", "announces 80 bytes, and 81 follow"),
        (lambda good: good[:9], "not an IDX file"),
        (lambda good: b"<!DOCTYPE html><html>", "not an IDX file.*DOCTYPE"),
        (lambda good: gzip.compress(good)[:-12], "cannot read"),
        (lambda good: gzip.compress(good)[:10] + b"\xff" * 40, "cannot read"),
        (lambda good: idx_bytes(torch.zeros(0, 5, 4)), "holds no data"),
        (lambda good: idx_bytes(torch.zeros(3, 5, 4)), "3 images, but .* 4 labels"),
        (lambda good: idx_bytes(torch.zeros(4, 7, 7)), "7x7, but test images 5x4"),
    ],
)
def test_bad_idx_files(tmp_path, damage, message):
    write_idx(tmp_path)
    (tmp_path / IMAGES).write_bytes(damage((tmp_path / IMAGES).read_bytes()))
    with pytest.raises(InputError, match=message):
        load_data("fashion-mnist", tmp_path)


def test_missing_data_says_where_to_get_it(tmp_path):
    with pytest.raises(InputError, match=f"has no {IMAGES}.*dataset-fashion-mnist"):
        load_data("fashion-mnist", tmp_path)
    with pytest.raises(InputError, match=r"not a folder.*dataset-fashion-mnist"):
        load_data("fashion-mnist", tmp_path / "absent")
    with pytest.raises(InputError, match="needs data_dir"):
        load_data("folder")
    with pytest.raises(InputError, match="Set data to 'folder'"):
        load_data("digits", tmp_path)


@pytest.mark.skipif(not idx.DEBIAN_FOLDER.is_dir(), reason="needs dataset-fashion-mnist")
def test_debians_fashion_mnist():
    data = load_data("fashion-mnist")
    assert data.train.images.shape == (60_000, 1, 28, 28)
    assert data.test.labels.bincount().tolist() == [1000] * 10


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_folder_by_class_is_learnt(tmp_path, monkeypatch, in_memory):
    if not in_memory:
        monkeypatch.setattr(folder, "MOST_BYTES_IN_MEMORY", 0)
    write_classes(tmp_path, 10, train="red", bus="blue", __MACOSX="red", **{".cache": "red"})
    (tmp_path / "bus" / "notes.txt").write_text("not an image")
    (tmp_path / "bus" / "._0.png").write_text("a resource fork")
    data = load_data("folder", tmp_path, 8)
    assert isinstance(data.train.images, torch.Tensor) == in_memory
    assert data.test.labels.tolist() == [0, 0, 1, 1] and len(data.train) == 16
    assert data.test.images[torch.tensor([3, 0])][..., 0, 0].tolist() == [[255, 0, 0], [0, 0, 255]]
    report = run(data="folder", data_dir=tmp_path, resolution=8, batch=8, learning_rate=0.02)
    assert report.test_accuracy == 1


def test_train_and_val_folders_share_their_labels(tmp_path):
    write_classes(tmp_path / "Train", a="red", b="blue")
    write_classes(tmp_path / "val", 1, b="blue")
    (tmp_path / "test").mkdir()
    Image.new("L", (5, 3), 7).save(tmp_path / "val" / "b" / "grey.JPG")
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "val" / "b" / "wide.png")
    data = load_data("folder", tmp_path)
    assert (len(data.train), data.test.labels.tolist()) == (10, [1, 1, 1])
    assert data.test.images[:, :, 31, 31].tolist() == [[0, 0, 255], [7, 7, 7], [128, 128, 128]]
    assert everything(data, data.test)[0].isfinite().all()  # though green never varies


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ([], "not a folder"),
        (["1.png"], "at least two; it has 0"),
        (["a/1.png", "a/2.png"], "at least two; it has 1"),
        (["a/1.png", "b/1.png"], "none to test on"),
        (["a/1.png", "b/1.txt"], "b holds no images"),
        (["a/1.png", "a/2.png", "b/broken.png"], "cannot read the image .*broken.png"),
        (["train/a/1.png", "train/b/1.png", "test/c/1.png"], "c is a class that the training"),
        (["train/a/1.png", "train/b/1.png", "test/1.png"], "test needs a subfolder"),
    ],
)
def test_bad_folders(tmp_path, layout, message):
    for name in layout:
        path = tmp_path / "photos" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 40)).save(path, format="png")
        if "broken" in name:
            path.write_bytes(path.read_bytes()[:45])
    with pytest.raises(InputError, match=message):
        load_data("folder", tmp_path / "photos")


def test_moves_are_every_flip_and_small_shift():
    images = torch.zeros(600, 2, 8, 16)
    images[:, 1, 3, 4] = 1
    result = moved(images, draw_moves(600, torch.Generator().manual_seed(0)))
    places = [tuple(place) for place in result.nonzero()[:, 1:].tolist()]
    expected = {(1, row, x + shift) for row in (2, 3, 4) for x in (4, 11) for shift in range(-2, 3)}
    assert result.shape == images.shape and len(places) == 600 and set(places) == expected
