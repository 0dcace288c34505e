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
_IMAGE_NAMES = ("x", "image", "images")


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
    for name in [name for name, column in train.items() if _is_pixels(name, column)]:
        for columns in (train, test or {}):
            if name in columns and columns[name].dtype == np.uint8:
                columns[name] = np.divide(columns[name], 255, dtype=np.float32)
    return train, test


def _is_pixels(name: str, column: np.ndarray) -> bool:
    """Bytes that are images, as opposed to labels, masks or token numbers."""
    if column.dtype != np.uint8 or column.ndim < 2 or column.max(initial=0) <= 1:
        return False
    width = column.shape[1]
    square = width >= 64 and any(c * math.isqrt(width // c) ** 2 == width for c in (1, 3))
    if column.ndim == 2:
        return square and name in _IMAGE_NAMES
    return not re.search(r"^y$|label|mask|target", name.lower())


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
                raise UsageError(
                    f"{str(directory)!r} has no file {prefix}-{part}-idx{rank}-ubyte, "
                    "with or without .gz."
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
    return read("train", "train"), read("test", "t10k") if has_test else None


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
    return train, test or None
