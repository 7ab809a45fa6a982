"""Loads labelled images: scikit-learn's digits, Fashion-MNIST, or a folder for each class."""

from pathlib import Path
from typing import Literal, get_args

import torch

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import one_of
from abnkit.lab.data.dataset import Dataset, Split, split_by_class
from abnkit.lab.data.idx import read_fashion_mnist

__all__ = ["Dataset", "Source", "Split", "load_data"]

Source = Literal["digits", "fashion-mnist", "folder"]


def load_data(source: Source, folder: Path | None = None, resolution: int | None = None) -> Dataset:
    """Loads a data set, whose images are scaled to squares with a side of `resolution`."""
    source = one_of("data", source, get_args(Source))
    if source == "folder":
        if folder is None:
            raise InputError(
                "data 'folder' needs data_dir: a folder with a subfolder for each class"
            )
        # This is imported late, so that the benchmarks run without Pillow.
        from abnkit.lab.data.folder import read_folder

        return read_folder(folder, resolution)
    if source == "fashion-mnist":
        return read_fashion_mnist(folder).at(resolution)
    if folder is not None:
        raise InputError(
            f"data_dir is {folder}, but data is 'digits', which come with scikit-learn. "
            "Set data to 'folder' or 'fashion-mnist'"
        )
    return _digits().at(resolution)


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.uint8).unsqueeze(1)
    labels = torch.tensor(digits.target, dtype=torch.int64)
    train, test = (Split(images[part], labels[part]) for part in split_by_class(labels))
    return Dataset("digits", 10, train, test)
