"""From the text of `--model` and `--data` to a function."""

import functools
import importlib
import importlib.util
import os
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from monitrain import builtin
from monitrain.cli import startup
from monitrain.errors import UsageError, unknown_name

NO_DATA = "none"
_CODE = re.compile(r"(?P<place>.+\.py|\w+(\.\w+)*):(?P<name>\w+(\.\w+)*)", re.S)


def names_code(spec: str) -> bool:
    """Whether loading `spec` would run somebody's code."""
    return bool(_CODE.fullmatch(spec)) and not os.path.exists(spec)


def find_model(spec: str) -> Any:
    """What `Trainer` takes as `build`."""
    if spec in builtin.MODELS:
        return builtin.MODELS[spec]
    if names_code(spec):
        return _attribute(spec)
    _require_function("model", spec)
    forms = [*builtin.MODELS, "file.py:function", "package.module:function"]
    raise UsageError(unknown_name("model", spec, forms))


def find_data(spec: str) -> Callable[..., Any]:
    """A function that returns the training data, or `(train, test)`."""
    if spec.lower() == NO_DATA:
        return lambda: None
    if not names_code(spec):
        _require_function("data", spec)
        return lambda: builtin.load_data(spec)
    if not callable(function := _attribute(spec)):
        raise UsageError(f"--data={spec} must name a function that returns the data.")
    return function


def portable(spec: str) -> str:
    """`spec` in a form that means the same from any working directory."""
    if spec in (*builtin.MODELS, "digits", NO_DATA):
        return spec
    return spec if names_code(spec) and ".py:" not in spec else os.path.abspath(expanded(spec))


def expanded(path: str) -> str:
    return os.path.expanduser(path)  # A shell leaves the ~ in --flag=~/path as it is.


def _require_function(flag: str, spec: str) -> None:
    if spec.removesuffix(":").endswith(".py"):
        raise UsageError(f"Name the function too, as in --{flag}={spec.rstrip(':')}:FUNCTION.")


def _attribute(spec: str) -> Any:
    place, _, name = spec.rpartition(":")
    # Not after loading TensorFlow: the file may first set the variables that it reads.
    with startup.quietly():
        module = _file(place) if place.endswith(".py") else _module(place)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        homes = (module.__name__, "monitrain.model.keras")
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", None) in homes]
        raise UsageError(f"In {place}: {unknown_name('function', name, own)}") from None


def _file(place: str) -> ModuleType:
    path = Path(expanded(place)).resolve()
    if not path.is_file():
        raise UsageError(f"There is no file {place!r}.")
    if str(path.parent) not in sys.path:  # As for a script, so that it can import its neighbours.
        sys.path.insert(0, str(path.parent))
    # Under its own name if that is free, so that a neighbour that imports it does not run it again.
    for name in (path.stem.replace(".", "_"), f"_{zlib.crc32(bytes(path)):x}"):
        if name not in sys.modules:
            break
        if Path(getattr(sys.modules[name], "__file__", None) or "").resolve() == path:
            return sys.modules[name]
    found = importlib.util.spec_from_file_location(name, path)
    assert found and found.loader
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports failed.
        raise UsageError(
            f"There is no module {error.name!r}. For a file, write path/to/file.py:function."
        ) from None
