"""Reads images from a folder for each class, with or without folders for the splits."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from abnkit.lab.common.errors import InputError
from abnkit.lab.data.dataset import Dataset, Split, split_by_class
from abnkit.lab.data.images import (
    Scales,
    images_in,
    is_hidden,
    is_image,
    may_be_deep,
    read_image,
    scales_of,
)

DEFAULT_RESOLUTION = 32
MOST_BYTES_IN_MEMORY = 2**30  # for each split; a larger one is read batch by batch

# Images of over 8 bits get their scale from a sample of the files. Brighter ones are not clipped.
_HEADERS_READ, _DEEP_IMAGES_READ = 2000, 64

Classes = dict[str, Path]
# The first of these is used. `test` comes last, because beside the others it often has no labels.
_TEST_WORDS = ("val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "test")
_SPLIT = re.compile(rf"(train|{'|'.join(_TEST_WORDS)})(?:ing)?(?:set|data)?")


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


class FolderLayout(NamedTuple):
    train: Classes
    test: Classes | None  # its keys are the training set's class names


def layout_of(folder: Path) -> FolderLayout:
    top = _subfolders(folder := _unwrapped(folder))
    inner = {name: _subfolders(path) for name, path in top.items()}
    nested = [name for name, path in top.items() if len(inner[name]) > 1 and not _has_images(path)]
    # A folder of images named `train` or `test_tube` may be a class, and not a split.
    named = [name for name in top if _split_of(name)]
    splits = [n for n in named if len(named) == len(top) or not _has_images(top[n])]
    if any(_split_of(name) == "train" for name in splits):
        train, test = _train_and_test(folder, named)
        if test is None and (others := [name for name in top if name != train]):
            raise InputError(
                f"{folder / train} looks like a training set, but {others[0]} beside it is not "
                f"named as a test set. Rename that to test, or give {folder / train} as data_dir"
            )
        classes = _classes(top[train])
        return FolderLayout(classes, _test_classes(top[test], classes) if test else None)
    if top and len(named) == len(top):
        raise InputError(f"{folder} has {' and '.join(top)}, but no folder to train on")
    if len(top) > 1 and all(not _has_images(top[n]) and _are_splits(inner[n]) for n in top):
        pairs = {name: _train_and_test(top[name], list(inner[name])) for name in top}
        tests = {name: top[name] / test for name, (_, test) in pairs.items() if test}
        return FolderLayout({n: top[n] / train for n, (train, _) in pairs.items()}, tests or None)
    shared = set.intersection(*(set(inner[name]) for name in nested)) if len(nested) > 1 else set()
    if len(shared) > 1:
        raise InputError(
            f"{' and '.join(nested[:2])} in {folder} both hold {', '.join(sorted(shared)[:3])}, so "
            "either could be the classes. Name the splits train and test, or if the outer folders "
            "are the classes, move them into one named train"
        )
    return FolderLayout(_classes(folder), None)


def _split_of(name: str) -> str | None:
    """Returns the split that a name such as Training, seg_test or val2017 stands for."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return next((found[1] for word in words if (found := _SPLIT.fullmatch(word.lower()))), None)


def _are_splits(names: Classes) -> bool:
    splits = list(map(_split_of, names))
    return all(splits) and "train" in splits


def _train_and_test(folder: Path, names: list[str]) -> tuple[str, str | None]:
    by_word = {w: [n for n in names if _split_of(n) == w] for w in ("train", *_TEST_WORDS)}
    chosen = list(filter(None, by_word.values()))[:2]
    for alike in chosen:
        if len(alike) > 1:
            raise InputError(f"{folder} has both {' and '.join(alike)}. Keep one of them there")
    return chosen[0][0], chosen[1][0] if len(chosen) > 1 else None


def _classes(folder: Path) -> Classes:
    if len(classes := _subfolders(_unwrapped(folder))) < 2:
        raise InputError(
            f"{folder} needs a subfolder of images for each class, and at least two; "
            f"it has {len(classes)}"
        )
    return classes


def _test_classes(folder: Path, classes: Classes) -> Classes:
    if list(found := _subfolders(folder)) == [folder.name]:
        found = _subfolders(folder / folder.name)
    if not found:
        raise InputError(f"{folder} needs a subfolder of images for each class; it has none")
    by_lower_case, tests = {name.casefold(): name for name in classes}, Classes()
    for name, path in found.items():
        own = name if name in classes else by_lower_case.get(name.casefold())
        if own is None or own in tests:
            raise InputError(f"{path} is a class that the training folder does not have")
        tests[own] = path
    return tests


def _unwrapped(folder: Path) -> Path:
    """Skips folders that hold only one other folder, as unpacking an archive often adds."""
    while len(inner := _subfolders(folder)) == 1 and not _has_images(folder):
        ((name, only),) = inner.items()
        if not _subfolders(only) or (_split_of(name) and name != folder.name):
            break
        folder = only
    return folder


def _has_images(folder: Path) -> bool:
    return any(map(is_image, folder.iterdir()))


def _subfolders(folder: Path) -> Classes:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    try:
        visible = (path for path in folder.iterdir() if not is_hidden(path.name))
        return {path.name: path for path in sorted(visible) if path.is_dir()}
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from error
