"""Images in a folder for each class, with or without `train` and `test` folders above those."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from abnkit.lab.common.errors import InputError
from abnkit.lab.data import photos
from abnkit.lab.data.dataset import Dataset, Split, split_by_class

DEFAULT_RESOLUTION = 32
MOST_BYTES_IN_MEMORY = 2**30  # for each split; a larger one is read batch by batch

_TEST_NAMES = ("val", "valid", "validation", "test")  # a `test` beside these often has no labels


@dataclass(frozen=True)
class _Files:
    paths: list[Path]
    resolution: int

    def __getitem__(self, indices: Tensor) -> Tensor:
        images = np.empty((len(indices), 3, self.resolution, self.resolution), np.uint8)
        with ThreadPoolExecutor() as pool:
            for row, pixels in enumerate(pool.map(self._read, indices.tolist())):
                images[row] = pixels
        return torch.from_numpy(images)

    def _read(self, index: int) -> np.ndarray:
        square = ImageOps.fit(
            photos.read_image(self.paths[index]), (self.resolution, self.resolution)
        )
        return np.asarray(square).transpose(2, 0, 1)


def read_folder(folder: Path, resolution: int | None) -> Dataset:
    """Each image is cropped to its central square. Labels follow the sorted names of classes."""
    resolution = resolution or DEFAULT_RESOLUTION
    by_name = {name.lower(): path for name, path in _subfolders(folder).items()}
    test_folder = next((by_name[name] for name in _TEST_NAMES if name in by_name), None)
    train_folder = by_name.get("train")
    # Without a test folder, a `train` among others is a class: the vehicle.
    if train_folder is None or (test_folder is None and len(by_name) > 1):
        train_folder, test_folder = folder, None

    classes = list(_subfolders(train_folder))
    if len(classes) < 2:
        raise InputError(
            f"{train_folder} needs a subfolder of images for each class, and at least two; "
            f"it has {len(classes)}"
        )
    train = paths, labels = _labelled(train_folder, classes)
    if test_folder is not None:
        test = _labelled(test_folder, classes)
    else:
        train, test = (([paths[i] for i in part], labels[part]) for part in split_by_class(labels))
        if not test[0]:
            raise InputError(f"{train_folder} has one image a class, which leaves none to test on")
    splits = _split(*train, resolution), _split(*test, resolution)
    return Dataset(folder.resolve().name, len(classes), *splits)


def _subfolders(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    try:
        # Such as .ipynb_checkpoints and __MACOSX, which tools leave behind.
        visible = (path for path in folder.iterdir() if not path.name.startswith((".", "__")))
        return {path.name: path for path in sorted(visible) if path.is_dir()}
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from error


def _labelled(folder: Path, classes: list[str]) -> tuple[list[Path], Tensor]:
    subfolders = _subfolders(folder)
    if not subfolders:
        raise InputError(f"{folder} needs a subfolder of images for each class; it has none")
    paths: list[Path] = []
    labels: list[int] = []
    for name, subfolder in subfolders.items():
        if name not in classes:
            raise InputError(f"{subfolder} is a class that the training folder does not have")
        found = photos.photos_in(subfolder)
        paths += found
        labels += [classes.index(name)] * len(found)
    return paths, torch.tensor(labels)


def _split(paths: list[Path], labels: Tensor, resolution: int) -> Split:
    files = _Files(paths, resolution)
    if len(paths) * 3 * resolution**2 > MOST_BYTES_IN_MEMORY:
        return Split(files, labels)
    return Split(files[torch.arange(len(paths))], labels)
