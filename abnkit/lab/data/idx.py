"""Reads Fashion-MNIST, or any data set that is stored in MNIST's four IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from abnkit.lab.common.errors import InputError
from abnkit.lab.data.dataset import Dataset, Split

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES = 0x08
_WHERE_FROM = (
    "Install Debian's dataset-fashion-mnist, or set data_dir to a folder with the four files of "
    "github.com/zalandoresearch/fashion-mnist"
)


def read_fashion_mnist(folder: Path | None) -> Dataset:
    folder = folder or DEBIAN_FOLDER
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. {_WHERE_FROM}")
    train, test = _read_pair(folder, "train"), _read_pair(folder, "t10k")
    sizes = ["x".join(map(str, images.shape[2:])) for images, _ in (train, test)]
    if sizes[0] != sizes[1]:
        raise InputError(f"{folder}: training images are {sizes[0]}, but test images {sizes[1]}")
    classes = 1 + int(max(train[1].max(), test[1].max()))
    return Dataset("fashion-mnist", classes, Split(*train), Split(*test))


def _read_pair(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    paths = _find(folder, f"{split}-images", 3), _find(folder, f"{split}-labels", 1)
    images, labels = _read_idx(paths[0], 3), _read_idx(paths[1], 1)
    if len(images) != len(labels):
        raise InputError(
            f"{paths[0]} holds {len(images):,} images, but {paths[1].name} {len(labels):,} labels"
        )
    return images.unsqueeze(1), labels.long()


def _find(folder: Path, stem: str, dimensions: int) -> Path:
    """Finds an IDX file, named as `train-images-idx3-ubyte` or as `train-images.idx3-ubyte`.

    It also looks in the subfolders that torchvision downloads to.
    """
    names = [f"{stem}{mark}idx{dimensions}-ubyte{end}" for mark in "-." for end in ("", ".gz")]
    for place in (folder, folder / "raw", folder / "FashionMNIST" / "raw"):
        for name in names:
            if (place / name).is_file():
                return place / name
    raise InputError(f"{folder} has no {names[0]} or {names[1]}. {_WHERE_FROM}")


def _read_idx(path: Path, dimensions: int) -> Tensor:
    try:
        content = path.read_bytes()
        # The name cannot say whether it is compressed, since browsers unpack it and keep the .gz.
        if content.startswith(_GZIP_MAGIC):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    header = struct.Struct(f">4s{dimensions}I")
    if len(content) < header.size or content[:4] != bytes((0, 0, _UNSIGNED_BYTES, dimensions)):
        raise InputError(
            f"{path} is not an IDX file of {'labels' if dimensions == 1 else 'images'}: "
            f"it starts with {content[:16]!r}"
        )
    shape = header.unpack_from(content)[1:]
    expected, found = math.prod(shape), len(content) - header.size
    if found != expected:
        raise InputError(
            f"{path} is damaged: its header announces {expected:,} bytes, and {found:,} follow"
        )
    if not expected:
        raise InputError(f"{path} holds no data")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header.size).view(shape)
