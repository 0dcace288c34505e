"""IDX and `.npz` files. Every claimed size is checked before anything is allocated for it."""

import contextlib
import gzip
import lzma
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from monitrain.errors import UsageError

_FREE_BYTES = 256 << 20
_MAX_RATIO = 200
_CHUNK_BYTES = 1 << 20
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_DAMAGE = (
    *(OSError, EOFError, ValueError, RuntimeError, struct.error, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


def read_idx(path: Path) -> np.ndarray:
    """The array in an IDX file, gzipped or not whatever its name says."""
    with _reading(path), path.open("rb") as raw:
        zipped = raw.peek(2).startswith(b"\x1f\x8b")
        file: Any = gzip.GzipFile(fileobj=raw) if zipped else raw
        zeros, code, rank = struct.unpack(">HBB", _exactly(file, 4))
        if zeros or code not in _IDX_TYPES or not 1 <= rank <= 4:
            raise ValueError("it does not start with an IDX header")
        shape = struct.unpack(f">{rank}I", _exactly(file, 4 * rank))
        dtype = np.dtype(_IDX_TYPES[code])
        if zipped:
            _check_expansion(path, math.prod(shape) * dtype.itemsize)
        else:
            _check_claim(shape, dtype, path.stat().st_size - raw.tell())
        return _read_array(file, shape, dtype)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """The arrays in an `.npz` file, by name."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        _check_expansion(path, sum(member.file_size for member in members))
        arrays = {}
        for member in members:
            name = member.filename.removesuffix(".npy")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name!r} is compressed in a way that NumPy does not write")
            with _reading(path, f"array {name!r} in "), archive.open(member) as file:
                arrays[name] = _read_npy(file, member.file_size)
        return arrays


def _read_npy(file: IO[bytes], size: int) -> np.ndarray:
    old = np.lib.format.read_magic(file) == (1, 0)
    read_header = (
        np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    )
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, and loading those could run code. "
            "Save arrays of numbers or strings, padded to one shape"
        )
    _check_claim(shape, dtype, size - file.tell())
    if fortran_order:
        return np.ascontiguousarray(_read_array(file, shape[::-1], dtype).T)
    return _read_array(file, shape, dtype)


@contextlib.contextmanager
def _reading(path: Path, part: str = "") -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except zipfile.BadZipFile as error:
        reason = f"it is truncated, damaged or not an .npz file ({error})"
        raise UsageError(f"Cannot read {part}{str(path)!r}: {reason}.") from None
    except (*_DAMAGE, MemoryError) as error:
        reason = "it is truncated" if isinstance(error, EOFError) else str(error)
        raise UsageError(f"Cannot read {part}{str(path)!r}: {reason}.") from None


def _check_claim(shape: tuple[int, ...], dtype: np.dtype, available: int) -> None:
    claimed = math.prod(shape) * dtype.itemsize
    if claimed > available or min(shape, default=0) < 0:
        raise ValueError(
            f"its header claims shape {shape}, which takes {claimed:,} bytes, but only "
            f"{available:,} follow. It is truncated or damaged"
        )


def _check_expansion(path: Path, claimed: int) -> None:
    size = path.stat().st_size
    if claimed > _FREE_BYTES + _MAX_RATIO * size:
        raise ValueError(
            f"its {size:,} bytes claim to unpack to {claimed:,}, and the limit is "
            f"{_FREE_BYTES >> 20} MiB plus {_MAX_RATIO} times the file's size. "
            "If the file is sound, store it uncompressed"
        )


def _exactly(file: IO[bytes], size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise EOFError
    return data


def _read_array(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    for start in range(0, len(data), _CHUNK_BYTES):
        part = data[start : start + _CHUNK_BYTES]
        part[:] = np.frombuffer(_exactly(file, len(part)), np.uint8)
    if file.read(1):  # Reaching the end also verifies the checksum.
        raise ValueError(f"it holds more than the shape in its header, {shape}")
    return data.view(dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
