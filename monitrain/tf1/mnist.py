"""The MNIST tutorial's `input_data`, which here reads local files and never downloads."""

import collections
import gzip
import math
import os
import zlib
from typing import IO, Any

import numpy as np
from tensorflow.compat import v1

from monitrain.errors import UsageError

Datasets = collections.namedtuple("Datasets", "train validation test")

_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


class DataSet:
    """Examples that `next_batch` hands out in the tutorial's order, from NumPy's global seed."""

    def __init__(
        self,
        images: Any,
        labels: Any,
        fake_data: bool = False,
        one_hot: bool = False,
        dtype: Any = v1.float32,
        reshape: bool = True,
        seed: int | None = None,
    ) -> None:
        graph_seed, own_seed = v1.get_seed(seed)
        np.random.seed(graph_seed if seed is None else own_seed)
        dtype = v1.as_dtype(dtype).base_dtype
        if dtype not in (v1.uint8, v1.float32):
            raise TypeError(f"The images can be uint8 or float32, not {dtype.name}.")
        self.one_hot = one_hot
        self._num_examples = 10000 if fake_data else len(images)
        if not fake_data:
            if len(images) != len(labels):
                raise UsageError(f"There are {len(images)} images but {len(labels)} labels.")
            if reshape:
                images = images.reshape(len(images), images.shape[1] * images.shape[2])
            if dtype == v1.float32:
                images = images.astype(np.float32) * np.float32(1 / 255)
        # Programs reach for these private names, to replace or rewind the data.
        self._images, self._labels = images, labels
        self._epochs_completed = self._index_in_epoch = 0

    images = property(lambda self: self._images)
    labels = property(lambda self: self._labels)
    num_examples = property(lambda self: self._num_examples)
    epochs_completed = property(lambda self: self._epochs_completed)

    def next_batch(self, batch_size: int, fake_data: bool = False, shuffle: bool = True) -> Any:
        if fake_data:
            label = [1] + [0] * 9 if self.one_hot else 0
            return [[1] * 784] * batch_size, [label] * batch_size
        if shuffle and not self._epochs_completed and not self._index_in_epoch:
            self._shuffle()
        left = self._num_examples - self._index_in_epoch
        if batch_size <= left:
            return self._take(batch_size)
        last = self._take(left)
        self._epochs_completed += 1
        self._index_in_epoch = 0
        if shuffle:
            self._shuffle()
        return tuple(map(np.concatenate, zip(last, self._take(batch_size - left), strict=True)))

    def _take(self, count: int) -> tuple[Any, Any]:
        rows = slice(self._index_in_epoch, self._index_in_epoch + count)
        self._index_in_epoch += count
        return self._images[rows], self._labels[rows]

    def _shuffle(self) -> None:
        order = np.random.permutation(self._num_examples)
        self._images, self._labels = self._images[order], self._labels[order]


def read_data_sets(
    train_dir: str,
    fake_data: bool = False,
    one_hot: bool = False,
    dtype: Any = v1.float32,
    reshape: bool = True,
    validation_size: int = 5000,
    seed: int | None = None,
    source_url: str | None = None,
) -> Datasets:
    if fake_data:
        return Datasets(*(DataSet([], [], True, one_hot, dtype, seed=seed) for _ in range(3)))
    arrays = []
    for name in _FILES:
        with open(maybe_download(name, train_dir), "rb") as file:
            arrays.append(
                extract_images(file) if "images" in name else extract_labels(file, one_hot)
            )
    images, labels, *test = arrays
    if not 0 <= validation_size <= len(images):
        raise UsageError(f"validation_size must be 0 to {len(images)}, not {validation_size}.")
    cut = validation_size
    parts = ([images[cut:], labels[cut:]], [images[:cut], labels[:cut]], test)
    return Datasets(*(DataSet(x, y, dtype=dtype, reshape=reshape, seed=seed) for x, y in parts))


def load_mnist(train_dir: str = "MNIST-data") -> Datasets:
    return read_data_sets(train_dir)


def maybe_download(filename: str, work_directory: str, source_url: str | None = None) -> str:
    """The path of the local file, under its own name or one that unpacking it gives."""
    unpacked = filename.removesuffix(".gz")
    for name in (filename, unpacked, unpacked.replace("-idx", ".idx")):
        if os.path.isfile(path := os.path.join(work_directory, name)):
            return path
    needed = ", ".join(_FILES) if filename in _FILES else filename
    raise FileNotFoundError(
        f"{filename} is not in {os.path.abspath(work_directory)}, and monitrain downloads nothing. "
        f"Put these there: {needed}"
    )


def extract_images(f: IO[bytes]) -> Any:
    return _read_idx(f, 3)[..., None]


def extract_labels(f: IO[bytes], one_hot: bool = False, num_classes: int = 10) -> Any:
    labels = _read_idx(f, 1)
    return dense_to_one_hot(labels, num_classes) if one_hot else labels


def dense_to_one_hot(labels_dense: Any, num_classes: int) -> Any:
    return np.eye(num_classes)[labels_dense.ravel()]


def _read_idx(file: IO[bytes], rank: int) -> Any:
    """The format: a tag that ends in the rank, each axis's length, then one byte a value."""
    data, start = file.read(), 4 + 4 * rank
    kind = "images" if rank == 3 else "labels"
    problem = UsageError(
        f"{getattr(file, 'name', 'This')} is not a whole file of MNIST {kind}. Get it again."
    )
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error):
        raise problem from None
    shape = [int.from_bytes(data[at : at + 4]) for at in range(4, start, 4)]
    if data[:4] != bytes([0, 0, 8, rank]) or len(data) != start + math.prod(shape):
        raise problem
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
