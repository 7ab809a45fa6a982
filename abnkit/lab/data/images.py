"""Reads image files of any bit depth, and scales their pixels to the range of 8-bit ones."""

import re
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from abnkit.lab.common.errors import InputError

Scales = dict[bool, float]  # factors for images of over 8 bits, by whether they hold floats

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".jp2", ".ppm", ".pgm", ".pbm"),
)
_UNREAD = (".heic", ".heif", ".dcm", ".dng", ".exr")
_BACKGROUND = 128  # behind transparent pixels: black and white drawings both show on grey
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    planes: list[Image.Image]  # one RGB image or, beyond 8 bits, a float image for each channel
    is_float: bool = False

    @property
    def is_deep(self) -> bool:
        return self.planes[0].mode == "F"

    def pixels(self, resize: Callable[[Image.Image], Image.Image], scales: Scales) -> np.ndarray:
        """Returns a (3, H, W) array, in uint8 or, for more than 8 bits, in float32."""
        if not self.is_deep:
            return np.asarray(resize(self.planes[0])).transpose(2, 0, 1)
        scale = scales.get(self.is_float) or scales_of([self])[self.is_float]
        pixels = np.stack([np.asarray(resize(plane)) for plane in self.planes]) * np.float32(scale)
        return np.broadcast_to(pixels, (3, *pixels.shape[1:]))


def scales_of(pictures: Iterable[Picture]) -> Scales:
    """Returns one scale for all images of over 8 bits, so that their relative brightness stays."""
    largest: Scales = {}
    for picture in pictures:
        if picture.is_deep:
            own = max(float(np.abs(np.asarray(plane)).max()) for plane in picture.planes)
            largest[picture.is_float] = max(own, largest.get(picture.is_float, 0))
    return {
        is_float: 255 / (top or 1) if is_float else 2.0 ** min(0, 8 - int(top).bit_length())
        for is_float, top in largest.items()
    }


def is_hidden(folder: str) -> bool:
    """Recognises folders that tools leave behind, such as .ipynb_checkpoints and __MACOSX."""
    return folder.startswith((".", "__", "@eaDir", "$RECYCLE"))


def is_image(path: Path) -> bool:
    # Names with a leading dot are thumbnails and resource forks, not pictures.
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and path.is_file()


def images_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    paths = [
        path
        for path in folder.rglob("[!.]*")
        if not any(map(is_hidden, path.relative_to(folder).parts[:-1]))
    ]
    if not (found := sorted(filter(is_image, paths))):
        raise InputError(f"{folder} holds no images ({', '.join(_SUFFIXES)})")
    if unread := [path for path in paths if path.suffix.lower() in _UNREAD]:
        text = (
            f"{len(unread)} images such as {unread[0]} were left out. Convert them to PNG or TIFF"
        )
        warnings.warn(text, stacklevel=2)
    return found


def may_be_deep(path: Path) -> bool:
    """Reads only the header, to tell whether the image has more than 8 bits a channel."""
    with suppress(Exception), Image.open(path) as stored:  # `read_image` names what is wrong
        return stored.mode[0] in "IF" or bool(_low_byte_tiles(stored))
    return False


def read_image(path: Path) -> Picture:
    try:
        with Image.open(path) as stored:
            picture, turn = _decoded(stored, path), None
            with suppress(Exception):  # a damaged EXIF block raises many kinds, and is not needed
                turn = _TURNS.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error
    planes = [plane if turn is None else plane.transpose(turn) for plane in picture.planes]
    return Picture(planes, picture.is_float)


def _decoded(stored: Image.Image, path: Path) -> Picture:
    if tiles := _low_byte_tiles(stored):
        with Image.open(path) as again:
            again.tile = tiles
            values = np.asarray(stored, np.float32) * 256 + np.asarray(again)
        if stored.mode == "RGBA":
            alpha = values[..., 3:] / 65535
            values = values * alpha + (1 - alpha) * 256 * _BACKGROUND
        return Picture([Image.fromarray(values[..., channel]) for channel in range(3)])
    if stored.mode[0] in "IF":  # convert() would clip these
        if not np.isfinite(values := np.asarray(stored).astype(np.float32)).all():
            raise ValueError("it holds NaN or inf")
        return Picture([Image.fromarray(values)], is_float=stored.mode == "F")
    if stored.has_transparency_data:
        background = Image.new("RGBA", stored.size, (_BACKGROUND,) * 3)
        stored = Image.alpha_composite(background, stored.convert("RGBA"))
    return Picture([stored.convert("RGB")])


def _low_byte_tiles(stored: Any) -> list[Any]:
    """Returns Pillow's tiles with their byte order swapped, so that it reads the low bytes.

    Pillow reads only the high byte of 16-bit colour.
    """
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    tiles = []
    for tile in stored.tile:
        mode, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if not (found := re.fullmatch("(RGBA?;16)([BLN])", str(mode))):
            return []
        tiles.append(tile._replace(args=(found[1] + other[found[2]], *rest)))
    return tiles
