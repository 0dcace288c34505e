"""Builds the modules that the user's code imports, from the tables in `names`.

A module that the tables change is served as a view, so that libraries keep the real one.
"""

import functools
import importlib
import pkgutil
from types import ModuleType
from typing import Any

from monitrain.tf1 import extra, names

_CHANGED = {*names.REPLACED, *names.RESTORED, *(name.rpartition(".")[0] for name in names.GONE)}
_LISTED = {*_CHANGED, *names.RENAMED, *names.SOURCES, *names.BUILT_APART}
PACKAGES = frozenset(name.partition(".")[0] for name in _LISTED)
"""The top-level packages that old code sees differently."""

_KERAS = "tensorflow.keras"
_PRIVATE = ("python", "core", "compiler", "tools", "_api")
_served: dict[str, ModuleType] = {}


class View(ModuleType):
    """A module with the members of its sources, and the changes that `names` lists for it."""

    def __init__(self, name: str, sources: list[ModuleType]) -> None:
        super().__init__(name)
        self.__sources = sources
        members = {k: v for source in reversed(sources) for k, v in vars(source).items()}
        hidden = {"__name__", "__getattr__", "__dir__", "__all__", *names.REPLACED.get(name, ())}
        for member, value in members.items():
            if member not in hidden and not self.__serves_apart(member, value):
                setattr(self, member, value)

    def __getattr__(self, member: str) -> Any:
        if member == "__all__":
            return self.__exported()
        value = self.__find(member)
        setattr(self, member, value)
        return value

    def __dir__(self) -> list[str]:
        inherited = (member for source in self.__sources for member in dir(source))
        return sorted({*vars(self), *inherited, *self.__added()})

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.__name__,)

    def __serves_apart(self, member: str, value: Any) -> bool:
        """Whether this member is a module that has changes of its own, as all of Keras's do."""
        in_keras = self.__name__.startswith(_KERAS) and isinstance(value, ModuleType)
        return in_keras or member in _children(self.__name__)

    def __find(self, member: str) -> Any:
        name = f"{self.__name__}.{member}"
        if target := names.REPLACED.get(self.__name__, {}).get(member):
            return _resolve(target)
        if member in _children(self.__name__):
            return _load(name)
        value = reason = None
        for source in self.__sources:
            try:
                value = getattr(source, member)
            except AttributeError as error:
                reason = reason or error
            else:
                if not self.__serves_apart(member, value):
                    return value
                break
        if target := names.RESTORED.get(self.__name__, {}).get(member):
            return _resolve(target)
        # 1.15 had loaded all of its modules, so code names them without importing them.
        if name.startswith("tensorflow.") and not member.startswith("__"):
            try:
                return _load(name)
            except ModuleNotFoundError as error:
                if not _is_about(error, name):
                    raise
        if value:
            return value
        if self.__name__ == "numpy" and name not in names.GONE:  # NumPy names the replacement.
            raise AttributeError(str(reason))
        raise AttributeError(
            _advised(f"module {self.__name__!r} has no attribute {member!r}", name)
        )

    def __added(self) -> list[str]:
        return [*names.REPLACED.get(self.__name__, ()), *names.RESTORED.get(self.__name__, ())]

    def __exported(self) -> list[str]:
        """What `import *` takes. NumPy's `bool` and `int` are Python's, so they do no harm."""
        public = [vars(source).get("__all__") or dir(source) for source in self.__sources[:1]]
        members = {*self.__added(), *(member for listed in public for member in listed)}
        # These two would load Estimator, and replace the program's own `tf`.
        return [member for member in members - {"estimator", "tf"} if not member.startswith("_")]


def serve(name: str) -> ModuleType:
    """What `import name` gives the user's code. Each parent gains its child, as on any import."""
    parent, _, child = name.rpartition(".")
    above = serve(parent) if parent else None
    module = _load(name)
    if above and not hasattr(above, child):
        setattr(above, child, module)
    return module


def import_from(name: str, member: str) -> Any:
    """What `from name import member` gives. An error keeps the module's own advice."""
    module = serve(name)
    try:
        return getattr(module, member)
    except AttributeError as error:
        message = f"cannot import name {member!r} from {name!r}: {error}"
    try:
        return serve(f"{name}.{member}")
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and not _is_about(error, f"{name}.{member}"):
            raise
    raise ImportError(message, name=name)


def _load(name: str) -> ModuleType:
    name = _current_name(name)
    if name not in _served:
        _served.setdefault(name, _build(name))
    return _served[name]


def _current_name(name: str) -> str:
    parts = name.split(".")
    for length in range(1, len(parts) + 1):
        if new := names.RENAMED.get(".".join(parts[:length])):
            return _current_name(".".join([new, *parts[length:]]))
    return name


def _build(name: str) -> ModuleType:
    package = ".".join(name.split(".")[:2])
    if package in ("tensorflow.estimator", "tensorflow_estimator.python"):
        extra.require_estimator()
    if name.startswith("tensorflow"):
        importlib.import_module("tensorflow")
    if package == "tensorflow.contrib":
        return importlib.import_module("monitrain.tf1.contrib").load(name[len(package) + 1 :])
    sources = _keras_sources(name) if package == _KERAS else list(filter(None, [_real(name)]))
    changed = name in _CHANGED or _children(name)
    if sources and not changed and package != _KERAS:
        return sources[0]
    if not sources and not changed:
        raise ModuleNotFoundError(_advised(f"No module named {name!r}", name), name=name)
    return View(name, sources)


def _real(name: str) -> ModuleType | None:
    """The module of today that `name` stands for."""
    top, *parts = name.split(".")
    if source := names.SOURCES.get(name):
        return _resolve(source) if ":" in source else importlib.import_module(source)
    if not parts:
        return importlib.import_module(name)
    if top != "tensorflow" or parts[0] in _PRIVATE:
        return _optional(name)
    # The public API is a tree of attributes, not all of which can be imported.
    found = getattr(_real(name.rpartition(".")[0]), parts[-1], None)
    return found if isinstance(found, ModuleType) else _optional(name)


def _keras_sources(name: str) -> list[ModuleType]:
    """The public module, then the private one: old code imports from both by the same path."""
    rest = name.removeprefix(_KERAS)
    places = filter(None, [f"api._v1.keras{rest}", names.KERAS_SOURCES.get(rest[1:]), f"src{rest}"])
    return list(filter(None, (_optional(f"{extra.keras_package()}.{place}") for place in places)))


def _optional(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise


def _resolve(target: str) -> Any:
    return pkgutil.resolve_name(target.format(keras=extra.keras_package()))


def _advised(message: str, name: str) -> str:
    return f"{message}. {names.GONE[name]}" if name in names.GONE else message


def _is_about(error: ModuleNotFoundError, name: str) -> bool:
    """Whether `name` is what is missing, and not something that it imports."""
    return error.name is None or f"{_current_name(name)}.".startswith(f"{error.name}.")


@functools.cache
def _children(name: str) -> frozenset[str]:
    """The modules directly below `name` that have changes, in themselves or further down."""
    below = (other.removeprefix(f"{name}.") for other in _LISTED if other.startswith(f"{name}."))
    return frozenset(rest.partition(".")[0] for rest in below)


def _unpickle(name: str) -> ModuleType:
    importlib.import_module("monitrain.tf1").enable()
    return serve(name)
