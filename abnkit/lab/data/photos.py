"""Batches of random crops from real photographs."""

import random
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from abnkit.lab.common.errors import InputError

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm")

# scikit-learn's two are CC BY 2.0, by danielbuechele and vultilion on Flickr.
_SAMPLES = (
    ("sklearn", "datasets/images/china.jpg"),
    ("sklearn", "datasets/images/flower.jpg"),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
)


def sample_photos() -> list[Path]:
    """The photographs that come with our dependencies."""
    specs = ((find_spec(package), name) for package, name in _SAMPLES)
    paths = (Path(spec.origin).parent / name for spec, name in specs if spec and spec.origin)
    if found := [path for path in paths if path.is_file()]:
        return found
    raise InputError("no sample photographs were found. Install scikit-learn, or pass --images DIR")


def photos_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    # Names with a leading dot are thumbnails and resource forks, not pictures.
    paths = (path for path in folder.rglob("[!.]*") if path.suffix.lower() in _SUFFIXES)
    if found := sorted(path for path in paths if path.is_file()):
        return found
    raise InputError(f"{folder} holds no images ({', '.join(_SUFFIXES)})")


def crop_batch(
    photos: list[Path], batch: int, size: int, seed: int = 0
) -> tuple[Tensor, Tensor, int]:
    """Crops, (batch, 3, size, size); which photograph each is from; and how many were used."""
    generator = random.Random(seed)
    pictures = [read_image(path) for path in generator.sample(photos, min(batch, len(photos)))]
    labels = [index % len(pictures) for index in range(batch)]
    crops = np.stack([np.asarray(_random_crop(pictures[i], size, generator)) for i in labels])
    pixels = torch.from_numpy(crops).permute(0, 3, 1, 2).contiguous()
    return (pixels / 255 - 0.45) / 0.225, torch.tensor(labels), len(pictures)


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I;16"):  # convert() would clip these to white
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return picture.convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error


def _random_crop(picture: Image.Image, size: int, generator: random.Random) -> Image.Image:
    side = min(picture.size) * generator.uniform(0.5, 1.0)
    left, top = (generator.uniform(0, length - side) for length in picture.size)
    return picture.resize((size, size), box=(left, top, left + side, top + side))
