"""NumPy's arrays as the programs of TensorFlow 1.15 knew them, where today's differ."""

import ctypes
import functools
import gc
import math
import re
import warnings
from collections.abc import Callable, Iterator, ValuesView
from typing import Any

import numpy as np

__all__ = ["math", "warnings"]  # NumPy had these as attributes.

NINF, NZERO, PZERO = -np.inf, -0.0, 0.0

_NEW_REFUSALS = re.compile(
    'inhomogeneous shape|Cannot convert a symbolic|Unable to avoid copy|as a "sequence" type'
)


def restore_tostring() -> None:
    """Python lets nobody assign to a built-in class, so this writes into its dictionary."""
    for kind in (np.ndarray, np.generic):
        if not hasattr(kind, "tostring"):
            gc.get_referents(vars(kind))[0]["tostring"] = kind.tobytes
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


class _Lenient:
    """A NumPy function that, where it now refuses its arguments, takes them as it used to."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.function(*args, **kwargs)
        except (NotImplementedError, TypeError, ValueError) as error:
            if not _NEW_REFUSALS.search(str(error)):
                raise
        if kwargs.get("copy") is False:  # It meant "only if needed".
            kwargs["copy"] = None
        if self.function is np.concatenate:
            return self.function(list(map(_as_before, args[0])), *args[1:], **kwargs)
        return self.function(
            *map(_as_before, args), **{k: _as_before(v) for k, v in kwargs.items()}
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lenient, (self.function,)


def _as_before(value: Any) -> Any:
    """Iterators were sequences, and a list of tensors or unequal rows was an array of objects."""
    if isinstance(value, Iterator | ValuesView):
        value = list(value)
    if isinstance(value, list | tuple):
        try:
            np.asarray(value)
        except NotImplementedError:
            return np.fromiter(value, object)
        except ValueError:
            return np.array(value, object)
    return value


def __getattr__(name: str) -> _Lenient:
    """The lenient form of any function of `numpy` or `numpy.random`. `names` lists those served."""
    if name.startswith("__"):
        raise AttributeError(name)
    return _Lenient(getattr(np, name, None) or getattr(np.random, name))


def teach_numba() -> None:
    """Numba compiles only the functions that it knows, so show it the real ones."""
    from numba.extending import typeof_impl

    typeof_impl.register(_Lenient, lambda lenient, context: typeof_impl(lenient.function, context))


def keep_strings_as_objects() -> None:
    """From pandas 3, a column of text has a type that TensorFlow cannot convert."""
    import pandas

    if int(pandas.__version__.partition(".")[0]) >= 3:
        pandas.set_option("future.infer_string", False)


def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
    if sep:
        return np.fromstring(string, dtype, count, sep=sep)
    return np.frombuffer(
        string.encode() if isinstance(string, str) else string, dtype, count
    ).copy()


def asscalar(a: Any) -> Any:
    return a.item()


def asfarray(a: Any, dtype: Any = np.float64) -> Any:
    return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else np.float64)


def in1d(ar1: Any, ar2: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    return np.isin(ar1, ar2, assume_unique, invert).ravel()
