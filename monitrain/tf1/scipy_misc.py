"""`scipy.misc` as of SciPy 1.1: its image functions, on Pillow, and the names that moved."""

import numbers
from typing import Any

import numpy as np
from scipy.special import comb, factorial, logsumexp

from monitrain.errors import import_extra

__all__ = [
    "bytescale",
    "comb",
    "factorial",
    "fromimage",
    "imread",
    "imresize",
    "imrotate",
    "imsave",
    "logsumexp",
    "toimage",
]

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "cubic": 3}


def bytescale(data: Any, cmin: Any = None, cmax: Any = None, high: int = 255, low: int = 0) -> Any:
    """Stretch the values over `low` to `high`, as bytes. Bytes stay as they are."""
    if data.dtype == np.uint8:
        return data
    if not 0 <= low <= high <= 255:
        raise ValueError(f"bytescale needs 0 <= low <= high <= 255, not {low} and {high}.")
    cmin = data.min() if cmin is None else cmin
    cmax = data.max() if cmax is None else cmax
    if cmax < cmin:
        raise ValueError(f"bytescale needs cmin <= cmax, not {cmin} and {cmax}.")
    stretched = (data - cmin) * ((high - low) / float(cmax - cmin or 1)) + low
    return (stretched.clip(low, high) + 0.5).astype(np.uint8)


def toimage(
    arr: Any,
    high: int = 255,
    low: int = 0,
    cmin: Any = None,
    cmax: Any = None,
    pal: Any = None,
    mode: str | None = None,
    channel_axis: int | None = None,
) -> Any:
    data, pillow = np.asarray(arr), _pillow()
    if data.ndim == 2 and mode == "F":
        return pillow.fromarray(data.astype(np.float32))
    if data.ndim == 3:
        if channel_axis is None:
            channel_axis = next((data.shape.index(n) for n in (3, 4) if n in data.shape), 2)
        data = np.moveaxis(data, channel_axis, 2)
    modes = {(): ("L", "P"), (3,): ("RGB", "YCbCr"), (4,): ("RGBA", "CMYK")}.get(data.shape[2:])
    if data.ndim < 2 or not modes or mode not in (None, *modes):
        raise ValueError(
            f"An array of shape {np.shape(arr)} makes no image of mode {mode}. Give it two axes "
            '(mode "L", "P" or "F"), or a third with 3 or 4 channels.'
        )
    pixels = bytescale(data, cmin, cmax, high, low).tobytes()
    image = pillow.frombytes(mode or modes[0], data.shape[1::-1], pixels)
    if pal is not None and data.ndim == 2:
        image.putpalette(np.asarray(pal, np.uint8).tobytes())
    return image


def fromimage(im: Any, flatten: bool = False, mode: str | None = None) -> Any:
    if not mode and im.mode == "P":
        mode = "RGBA" if "transparency" in im.info else "RGB"
    if mode and mode != im.mode:
        im = im.convert(mode)
    if flatten or im.mode == "1":
        im = im.convert("F" if flatten else "L")
    return np.array(im)


def imread(name: Any, flatten: bool = False, mode: str | None = None) -> Any:
    with _pillow().open(name) as image:
        return fromimage(image, flatten, mode)


def imsave(name: Any, arr: Any, format: str | None = None) -> None:
    toimage(arr, channel_axis=2).save(name, format)


def imresize(arr: Any, size: Any, interp: str = "bilinear", mode: str | None = None) -> Any:
    """`size` is a percentage if an integer, a fraction if a float, or else (height, width)."""
    image = toimage(arr, mode=mode)
    if isinstance(size, numbers.Real):
        scale = float(size) / 100 if isinstance(size, numbers.Integral) else float(size)
        size = (int(image.height * scale), int(image.width * scale))
    return fromimage(image.resize((size[1], size[0]), _FILTERS[interp]))


def imrotate(arr: Any, angle: float, interp: str = "bilinear") -> Any:
    return fromimage(toimage(arr).rotate(angle, _FILTERS[interp]))


def _pillow() -> Any:
    return import_extra("PIL.Image", extra="tf1", feature="scipy.misc")
