"""The data that `--data` can name: the bundled digits, a directory of IDX files or an `.npz`."""

import gzip
import importlib.resources
import logging
import math
import re
from pathlib import Path

import numpy as np

from monitrain.builtin.files import read_idx, read_npz
from monitrain.errors import UsageError

logger = logging.getLogger("monitrain")

Columns = dict[str, np.ndarray]

DIGITS_EPOCHS = 40

_IDX_NAME = re.compile(
    r"(?:[a-z0-9_-]*[-_])?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_.](?:ubyte|int)(\.gz)?"
)
_SPLIT_NAME = re.compile(r"(?P<a>.+)_(?P<split_a>train|test)|(?P<split_b>train|test)_(?P<b>.+)")
_TEST_NAME = re.compile(r"(?<![a-z])(t10k|test|val|eval)(ing|id|idation|set)?(?![a-z])")
_IMAGE_NAMES = ("x", "image", "images", "img", "imgs")
_MOST_CLASSES = 200  # A map of classes has fewer distinct values than a photograph.


def load_data(spec: str) -> tuple[Columns, Columns | None]:
    """Return the training columns that `spec` names, and the test columns if there are any."""
    if spec == "digits":
        return _digits()
    path = Path(spec).expanduser()
    if spec and path.is_dir():
        train, test = _idx_directory(path)
    elif path.is_file() and path.suffix.lower() == ".npz":
        train, test = _npz(path)
    else:
        problem = "is no kind of data that monitrain reads" if path.exists() else "does not exist"
        raise UsageError(
            f"The data {spec!r} {problem}. Give 'digits', a directory of MNIST-format IDX files, "
            "or an .npz file."
        )
    _scale_images(spec, train, test or {})
    return train, test


def _scale_images(spec: str, train: Columns, test: Columns) -> None:
    """Turn `uint8` images into floats from 0 to 1. Training and test data get one decision."""
    for name in dict.fromkeys(map(str.lower, train)):
        places = [(split, key) for split in (train, test) for key in split if key.lower() == name]
        arrays = [split[key] for split, key in places]
        pixels = [array for array in arrays if _may_be_pixels(array)]
        if not pixels:
            continue
        if name not in _IMAGE_NAMES:
            if pixels[0].ndim > 2 and len(np.unique(pixels[0][:10])) > _MOST_CLASSES:
                logger.warning(
                    f"{name!r} in {spec!r} looks like images, and keeps its values of 0 to 255. "
                    f"To have it divided by 255, name it one of: {', '.join(_IMAGE_NAMES)}."
                )
            continue
        if any(array.dtype != np.uint8 for array in arrays):
            raise UsageError(
                f"In {spec!r}, {name!r} is {arrays[0].dtype} for training and {arrays[-1].dtype} "
                "for testing. Only uint8 images are divided by 255, so the two could end up on "
                "different scales. Save both with one type."
            )
        for split, key in places:
            split[key] = np.divide(split[key], 255, dtype=np.float32)


def _may_be_pixels(array: np.ndarray) -> bool:
    """Whether these are bytes, not just zeros and ones, shaped as images or flattened squares."""
    if array.dtype != np.uint8 or array.ndim < 2 or array.max(initial=0) <= 1:
        return False
    width = array.shape[1]
    square = width >= 64 and any(c * math.isqrt(width // c) ** 2 == width for c in (1, 3))
    return array.ndim > 2 or square


def _digits() -> tuple[Columns, Columns]:
    packed = importlib.resources.files("monitrain.builtin").joinpath("digits/digits.csv.gz")
    table = np.loadtxt(gzip.decompress(packed.read_bytes()).splitlines(), np.int32, delimiter=",")
    x, y = np.divide(table[:, :-1], 16, dtype=np.float32).reshape(-1, 8, 8), table[:, -1]
    held_out = np.zeros(len(y), bool)
    for digit in range(10):
        held_out[np.flatnonzero(y == digit)[4::5]] = True
    return {"x": x[~held_out], "y": y[~held_out]}, {"x": x[held_out], "y": y[held_out]}


def _idx_directory(directory: Path) -> tuple[Columns, Columns | None]:
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(directory.iterdir()):
        match = _IDX_NAME.fullmatch(path.name.lower())
        if match and path.is_file():
            first = found.setdefault(("train" if match[1] == "train" else "test", match[2]), path)
            if _stem(first) != _stem(path):
                raise UsageError(
                    f"{str(directory)!r} holds more than one data set: {first.name!r} and "
                    f"{path.name!r}. Give each a directory of its own."
                )

    def read(split: str, prefix: str) -> Columns:
        for part, rank in (("images", 3), ("labels", 1)):
            if (split, part) not in found:
                others = [p.name for p in sorted(directory.iterdir()) if p not in found.values()]
                unknown = f" Not recognised: {others[:10]}." if others else ""
                raise UsageError(
                    f"{str(directory)!r} has no file {prefix}-{part}-idx{rank}-ubyte, "
                    f"with or without .gz.{unknown}"
                )
        images, labels = found[split, "images"], found[split, "labels"]
        x, y = read_idx(images), read_idx(labels)
        if x.ndim < 2 or y.shape != x.shape[:1]:
            raise UsageError(
                f"{str(images)!r} has shape {x.shape} and {str(labels)!r} has shape {y.shape}, "
                "which is not one label for each image."
            )
        return {"x": x, "y": y.astype(np.int32) if y.dtype.kind in "iu" else y}

    has_test = any(split == "test" for split, _ in found)
    names = [path.name for path in sorted(directory.iterdir()) if path.suffix != ".py"]
    unread = [name for name in names if name[0] != "." and _names_test_data(name)]
    if unread and not has_test:
        logger.warning(
            f"There is no test data, as {unread} in {str(directory)!r} are not recognised. Test "
            "files are named t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte, or that with .gz."
        )
    return read("train", "train"), read("test", "t10k") if has_test else None


def _names_test_data(name: str) -> bool:
    return bool(_TEST_NAME.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _stem(path: Path) -> str:
    """The same for a file and its unpacked copy."""
    return re.sub(r"[-_.]|\.?gz$", "", path.name.lower())


def _npz(path: Path) -> tuple[Columns, Columns | None]:
    splits: dict[str, Columns] = {"train": {}, "test": {}, "": {}}
    for key, array in read_npz(path).items():
        match = _SPLIT_NAME.fullmatch(key.lower())
        split = (match["split_a"] or match["split_b"]) if match else ""
        name = key[slice(*match.span("a" if match["a"] else "b"))] if match else key
        name = name.lower() if name in ("X", "Y") else name
        if name in splits[split]:
            raise UsageError(f"{str(path)!r} has two arrays for {name!r}; one of them is {key!r}.")
        if name == "y" and array.shape[1:] == (1,) and array.dtype.kind in "iu" and match:
            array = array[:, 0]  # As Keras keeps CIFAR's labels.
        splits[split][name] = array
    train, test, plain = splits.values()
    if not train:
        train, plain = plain, {}
    if not train:
        raise UsageError(
            f"{str(path)!r} has no training data. It needs arrays named x_train and y_train, or "
            "named after the model's inputs."
        )
    if plain:
        logger.warning(f"Not using {sorted(plain)} in {str(path)!r}: neither _train nor _test.")
    elif not test and (unread := sorted(filter(_names_test_data, train))):
        logger.warning(
            f"There is no test data, as {unread} in {str(path)!r} are not recognised. Name the "
            "arrays like x_train and x_test."
        )
    return train, test or None
