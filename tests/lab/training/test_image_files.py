"""Image folders as people have them."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from abnkit.lab.common.errors import InputError
from abnkit.lab.data import folder, load_data, photos

RAMP = np.tile(np.arange(32), (32, 1))


def write(root, folders, picture=None, name="{}.png", count=2, **options):
    for place in folders.split():
        (root / place).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            (picture or Image.new("L", (4, 4))).save(root / place / name.format(number), **options)


@pytest.mark.parametrize(
    "folders",
    [
        *(
            f"{train}/cat {train}/dog {train}/fox {test}/Dog {test}/fox"
            for train, test in [
                ("Training", "Testing"),
                ("training_set", "test_set"),
                ("train", "eval"),
                ("TrainImages", "val2017"),
                ("seg_train/seg_train", "seg_test/seg_test"),
                ("archive/train", "archive/dev"),
            ]
        ),
        "cat/train dog/train fox/train dog/test fox/test",
    ],
)
def test_splits(tmp_path, folders):
    write(tmp_path, folders)
    data = load_data("folder", tmp_path)
    assert data.train.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert data.test.labels.tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize(
    "folders",
    [
        "bullet_train test_tube zebra",
        "a/one a/two b/three c",
        "train/a/day train/a/night train/b/day train/b/night train/c",
    ],
)
def test_classes_that_are_no_splits(tmp_path, folders):
    write(tmp_path, folders)
    assert load_data("folder", tmp_path).classes == 3


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("fold1/cat fold1/dog fold2/cat fold2/dog", "either could be the classes"),
        ("train/cat train/dog rest/cat rest/dog", "rest beside it is not named as a test set"),
        ("train_a/x train_a/y train_b/x train_b/y", "both train_a and train_b"),
        ("val/cat val/dog test/cat test/dog", "no folder to train on"),
        ("Training Testing", "needs a subfolder of images for each class"),
    ],
)
def test_an_ambiguous_layout_is_named(tmp_path, folders, message):
    write(tmp_path, folders)
    with pytest.raises(InputError, match=message):
        load_data("folder", tmp_path)


def test_hidden_folders_are_skipped_and_jfif_is_read(tmp_path):
    root = tmp_path / ".cache"
    write(root, "a b a/.ipynb_checkpoints b/__MACOSX b/@eaDir/0.png")
    write(root, "a", name="{}.JFIF", format="jpeg")
    (root / "b" / "phone.heic").touch()
    with pytest.warns(UserWarning, match="phone.heic were left out"):
        data = load_data("folder", root)
    assert len(data.train) + len(data.test) == 6


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize(
    ("pixels", "suffix"),
    [
        ((RAMP / 31).astype("float32"), "tif"),
        ((RAMP * 1e-6 - 2e-5).astype("float32"), "tif"),
        ((RAMP * 70_000 - 1024).astype("int32"), "tif"),
        ((RAMP * 130).astype("uint16"), "png"),
        ((RAMP * 130).astype(">u2"), "tif"),
        ((RAMP + 60_000).astype("uint16"), "png"),
    ],
)
def test_deep_images_keep_their_values(tmp_path, monkeypatch, pixels, suffix, in_memory):
    monkeypatch.setattr(folder, "MOST_BYTES_IN_MEMORY", in_memory * 2**30)
    dimmer = np.minimum(pixels, pixels[0, 7]).astype(pixels.dtype)
    for name, values in (("a", pixels), ("b", dimmer)):
        write(tmp_path, name, Image.fromarray(values), f"{{}}.{suffix}")
    data = load_data("folder", tmp_path, 32)
    exact = torch.tensor(np.stack([pixels, dimmer]).astype("float64"))
    exact = (exact - exact.mean()) / exact.std(correction=0)
    images, _ = data.batch(data.test, torch.arange(2), torch.device("cpu"))
    torch.testing.assert_close(images[:, 1].double(), exact, atol=1e-3, rtol=0)
    crops = photos.crop_batch(photos.photos_in(tmp_path / "a"), 1, 16)[0]
    assert crops.dtype == torch.float32 and len(crops[0, 0, 0].unique()) == 16
    assert crops.abs().max() < 8


def test_twelve_bits_of_colour(tmp_path):
    def chunk(kind, content):
        checksum = struct.pack(">I", zlib.crc32(kind + content))
        return struct.pack(">I", len(content)) + kind + content + checksum

    values = np.dstack([RAMP * 130, RAMP, RAMP.T * 9]).astype(">u2")
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    header = chunk(b"IHDR", struct.pack(">2I5B", 32, 32, 16, 2, 0, 0, 0))
    for name in ("a/0", "a/1", "b/0"):
        (path := tmp_path / f"{name}.png").parent.mkdir(exist_ok=True)
        path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b""))
    read = load_data("folder", tmp_path, 32).train.images[0]
    assert np.array_equal(read.permute(1, 2, 0) * 16, values)


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground(tmp_path, ink):
    drawing = np.dstack([RAMP * 0 + ink, RAMP * 8]).astype("uint8")
    write(tmp_path, "a b", Image.fromarray(drawing))
    assert len(load_data("folder", tmp_path, 32).train.images.unique()) == 32


def test_missing_values_are_named(tmp_path):
    write(tmp_path, "a b", Image.fromarray(np.full((2, 2), np.nan, "float32")), "{}.tif")
    with pytest.raises(InputError, match=r"0\.tif: it holds NaN"):
        load_data("folder", tmp_path)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[274] = orientation
    picture = Image.fromarray(np.arange(16, dtype="uint8").reshape(4, 4))
    write(tmp_path, "a b", picture, f"{{}}.{suffix}", exif=exif)
    with Image.open(tmp_path / f"a/0.{suffix}") as stored:
        upright = np.asarray(ImageOps.exif_transpose(stored))
    assert np.array_equal(load_data("folder", tmp_path, 4).train.images[0, 0], upright)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("name", ["{}.jpg", "{}.png", "{}.webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12"])
def test_damaged_exif(tmp_path, exif, name):
    write(tmp_path, "a b", Image.new("RGB", (4, 4), "white"), name, exif=exif)
    assert load_data("folder", tmp_path).train.images.min() > 250
