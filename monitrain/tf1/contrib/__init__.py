"""`tf.contrib` for TF1 programs: modules that find each name on first use, in table.py."""

import functools
import importlib.util
import types
from typing import Any

from monitrain.errors import MissingExtraError
from monitrain.tf1.contrib.advice import missing
from monitrain.tf1.contrib.table import MODULES

_PACKAGE = "tensorflow.contrib"


@functools.cache
def load(dotted: str) -> types.ModuleType:
    """The module `tf.contrib.<dotted>`, or contrib itself for "". Imports nothing yet."""
    if dotted not in _paths():
        raise ImportError(missing(dotted))
    return _Module(dotted)


class _Module(types.ModuleType):
    def __init__(self, dotted: str) -> None:
        super().__init__(_join(_PACKAGE, dotted))
        self.__path__ = []
        self.__dotted = dotted
        self.__named: dict[str, tuple[str, str]] = {}
        self.__whole: list[str] = []
        for source, names in MODULES.get(dotted, {}).items():
            for entry in names.split():
                if entry == "*":
                    self.__whole.append(source)
                else:
                    name, _, original = entry.partition("=")
                    self.__named[name] = (source, original or name)

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [name for name in self.__names() if not name.startswith("_")]
        if name.startswith("__"):
            raise AttributeError(name)
        value = vars(self)[name] = self.__find(name)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `ops.arg_scope` must not hide the function `ops.arg_scope`.
        if not (isinstance(value, _Module) and name in self.__named):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return self.__names()

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self.__dotted,)

    def __find(self, name: str) -> Any:
        if name in self.__named:
            source, original = self.__named[name]
            return getattr(_import(source), original)
        dotted = _join(self.__dotted, name)
        if dotted in _paths():
            return load(dotted)
        for source in map(_import, self.__whole):
            if hasattr(source, name):
                return getattr(source, name)
        raise AttributeError(missing(dotted))

    def __names(self) -> list[str]:
        names = set(self.__named)
        for path in _paths() - {""}:
            parent, _, name = path.rpartition(".")
            if parent == self.__dotted:
                names.add(name)
        for source in map(_import, self.__whole):
            names.update(name for name in getattr(source, "__all__", dir(source)))
        # `import *` must not replace the program's own `tf` with that of a library.
        return sorted(names - {"tf"})


@functools.cache
def _paths() -> frozenset[str]:
    """The table's modules, and every package above them."""
    parts = [path.split(".") for path in MODULES]
    return frozenset(".".join(path[:end]) for path in parts for end in range(len(path) + 1))


def _import(source: str) -> Any:
    module, _, attributes = source.partition(":")
    package = module.partition(".")[0]
    if package in ("tf_slim", "tensorflow_estimator") and not importlib.util.find_spec(package):
        raise MissingExtraError(
            f"This part of tf.contrib needs {package}, which is not installed. "
            'In the monitrain checkout, run: pip install ".[tf1]"'
        )
    found = importlib.import_module(module, __name__)
    return functools.reduce(getattr, filter(None, attributes.split(".")), found)


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))
