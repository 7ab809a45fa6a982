"""Reads images from a folder for each class, with or without folders for the splits."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from abnkit.lab.common.errors import InputError
from abnkit.lab.data.dataset import Dataset, Split, split_by_class
from abnkit.lab.data.images import Scales, images_in, may_be_deep, read_image, scales_of
from abnkit.lab.data.layout import Classes, layout_of

DEFAULT_RESOLUTION = 32
MOST_BYTES_IN_MEMORY = 2**30  # for each split; a larger one is read batch by batch

# Images of over 8 bits are scaled by a sample of them. Brighter ones are not clipped.
_HEADERS_READ, _DEEP_IMAGES_READ = 2000, 64


@dataclass(frozen=True)
class _Files:
    paths: list[Path]
    resolution: int
    scales: Scales

    def __getitem__(self, indices: Tensor) -> Tensor:
        shape = (len(indices), 3, self.resolution, self.resolution)
        images = np.empty(shape, np.float32 if self.scales else np.uint8)
        with ThreadPoolExecutor() as pool:
            for row, pixels in enumerate(pool.map(self._read, indices.tolist())):
                images = images.astype(np.promote_types(images.dtype, pixels.dtype), copy=False)
                images[row] = pixels
        return torch.from_numpy(images)

    def _read(self, index: int) -> np.ndarray:
        square = partial(ImageOps.fit, size=(self.resolution, self.resolution))
        return read_image(self.paths[index]).pixels(square, self.scales)


def read_folder(folder: Path, resolution: int | None) -> Dataset:
    """Crops each image to its central square. Labels follow the sorted names of the classes."""
    layout = layout_of(folder)
    labels_of = {name: label for label, name in enumerate(layout.train)}
    train = paths, labels = _labelled(layout.train, labels_of)
    if layout.test is not None:
        test = _labelled(layout.test, labels_of)
    else:
        train, test = (([paths[i] for i in part], labels[part]) for part in split_by_class(labels))
        if not test[0]:
            raise InputError(f"{folder} has one image a class, which leaves none to test on")
    deep = list(filter(may_be_deep, _spread(train[0] + test[0], _HEADERS_READ)))
    scales = scales_of(map(read_image, _spread(deep, _DEEP_IMAGES_READ)))
    splits = (_split(*part, resolution or DEFAULT_RESOLUTION, scales) for part in (train, test))
    return Dataset(folder.resolve().name, len(labels_of), next(splits), next(splits))


def _spread(paths: list[Path], about: int) -> list[Path]:
    return paths[:: max(1, len(paths) // about)]


def _labelled(classes: Classes, labels_of: dict[str, int]) -> tuple[list[Path], Tensor]:
    found = [(path, labels_of[name]) for name in classes for path in images_in(classes[name])]
    return [path for path, _ in found], torch.tensor([label for _, label in found])


def _split(paths: list[Path], labels: Tensor, resolution: int, scales: Scales) -> Split:
    files = _Files(paths, resolution, scales)
    if len(paths) * 3 * resolution**2 * (4 if scales else 1) > MOST_BYTES_IN_MEMORY:
        return Split(files, labels)
    return Split(files[torch.arange(len(paths))], labels)
