"""What programs could rely on in Python 3.7, the last that ran TensorFlow 1.15.

Each is something that is now an error, so adding it to the real module changes no working code.
"""

import collections
import collections.abc
import fractions
import functools
import inspect
import math
import random
import threading
import time
from collections.abc import Callable
from typing import Any

ArgSpec = collections.namedtuple("ArgSpec", "args varargs keywords defaults")


def restore() -> None:
    for name in collections.abc.__all__:
        if name != "ByteString":  # Naming it warns.
            vars(collections).setdefault(name, getattr(collections.abc, name))
    vars(time).setdefault("clock", time.process_time)
    vars(inspect).setdefault("getargspec", _getargspec)
    vars(fractions).setdefault("gcd", math.gcd)
    threading.Thread.isAlive = threading.Thread.is_alive  # type: ignore[attr-defined]
    random.sample = _taking_sets(random.sample)


def load_yaml(stream: Any, Loader: Any = None) -> Any:
    """`yaml.load` needed no loader."""
    import yaml

    return yaml.load(stream, Loader or yaml.FullLoader)


def _getargspec(func: Callable[..., Any]) -> ArgSpec:
    return ArgSpec(*inspect.getfullargspec(func)[:4])


def _taking_sets(sample: Callable[..., Any]) -> Any:
    @functools.wraps(sample)
    def sample_any(population: Any, *args: Any, **kwargs: Any) -> Any:
        is_set = isinstance(population, collections.abc.Set)
        return sample(tuple(population) if is_set else population, *args, **kwargs)

    return sample_any
