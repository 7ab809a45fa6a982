"""Makes batches of random crops from real photographs."""

import random
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from abnkit.lab.common.errors import InputError
from abnkit.lab.data.images import Picture, Scales, images_in, read_image, scales_of

# scikit-learn's two are CC BY 2.0, by danielbuechele and vultilion on Flickr.
_SAMPLES = (
    ("sklearn", "datasets/images/china.jpg"),
    ("sklearn", "datasets/images/flower.jpg"),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
)


def photos_in(folder: Path | None) -> list[Path]:
    """Lists the folder's images, or the sample photographs if there is no folder."""
    return sample_photos() if folder is None else images_in(folder)


def sample_photos() -> list[Path]:
    """Lists the photographs that come with scikit-learn and Matplotlib."""
    specs = ((find_spec(package), name) for package, name in _SAMPLES)
    paths = (Path(spec.origin).parent / name for spec, name in specs if spec and spec.origin)
    if found := [path for path in paths if path.is_file()]:
        return found
    raise InputError("no sample photographs were found. Install scikit-learn, or pass --images DIR")


def crop_batch(
    photos: list[Path], batch: int, size: int, seed: int = 0
) -> tuple[Tensor, Tensor, int]:
    """Returns the crops, the index of each one's photograph, and the number of photographs."""
    generator = random.Random(seed)
    pictures = [read_image(path) for path in generator.sample(photos, min(batch, len(photos)))]
    labels = [index % len(pictures) for index in range(batch)]
    scales = scales_of(pictures)
    crops = np.stack([_random_crop(pictures[i], size, generator, scales) for i in labels])
    pixels = torch.from_numpy(crops).contiguous()
    return (pixels / 255 - 0.45) / 0.225, torch.tensor(labels), len(pictures)


def _random_crop(
    picture: Picture, size: int, generator: random.Random, scales: Scales
) -> np.ndarray:
    sides = picture.planes[0].size
    side = min(sides) * generator.uniform(0.5, 1.0)
    left, top = (generator.uniform(0, length - side) for length in sides)
    box = (left, top, left + side, top + side)
    return picture.pixels(lambda plane: plane.resize((size, size), box=box), scales)
