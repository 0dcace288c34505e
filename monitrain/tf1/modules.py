"""Builds the modules that the user's code imports, from the tables in `names`.

A module that the tables change is served as a view, so that libraries keep the real one.
"""

import functools
import importlib
import pkgutil
from types import ModuleType
from typing import Any

from monitrain.tf1 import extra, names

PACKAGES = frozenset(name.partition(".")[0] for name in (*names.CHANGED, *names.RENAMED))
"""The top-level packages that old code sees differently."""

_REAL = ("python", "core", "compiler", "tools", "_api")
_served: dict[str, ModuleType] = {}


class View(ModuleType):
    """A module with the members of its sources, and the changes that `names` lists for it."""

    def __init__(self, name: str, sources: list[ModuleType]) -> None:
        super().__init__(name)
        for source in reversed(sources):
            vars(self).update(vars(source))
        for member in _changed_members(name):
            vars(self).pop(member, None)
        if name.startswith("tensorflow.keras"):  # Each of its modules is a view.
            for member in [k for k, v in vars(self).items() if isinstance(v, ModuleType)]:
                del vars(self)[member]
        for member in ("__getattr__", "__dir__", "__all__"):
            vars(self).pop(member, None)
        self.__name__ = name
        self.__sources = sources

    def __getattr__(self, member: str) -> Any:
        if member == "__all__":
            return self.__exported()
        value = self.__find(member)
        setattr(self, member, value)
        return value

    def __dir__(self) -> list[str]:
        inherited = (member for source in self.__sources for member in dir(source))
        return sorted({*vars(self), *inherited, *names.CHANGED.get(self.__name__, ())})

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.__name__,)

    def __find(self, member: str) -> Any:
        name = f"{self.__name__}.{member}"
        if target := names.CHANGED.get(self.__name__, {}).get(member):
            return pkgutil.resolve_name(target)
        if member not in _changed_members(self.__name__):
            for source in self.__sources:
                if hasattr(source, member):
                    value = getattr(source, member)
                    if not (isinstance(value, ModuleType) and name.startswith("tensorflow.keras")):
                        return value
                    return _served.setdefault(name, View(name, _keras_sources(name) or [value]))
        if member in _changed_members(self.__name__) or self.__name__.startswith("tensorflow"):
            try:
                if not member.startswith("__"):
                    return _load(name)
            except ModuleNotFoundError as error:
                if not _is_about(error, name):
                    raise
        raise AttributeError(self.__explain(member))

    def __explain(self, member: str) -> str:
        message = f"module {self.__name__!r} has no attribute {member!r}"
        if advice := names.GONE.get(f"{self.__name__}.{member}"):
            return f"{message}. {advice}"
        try:
            if self.__name__ == "numpy":  # NumPy names the replacement itself.
                getattr(self.__sources[0], member)
        except AttributeError as error:
            return str(error)
        return message

    def __exported(self) -> list[str]:
        first = self.__sources[0] if self.__sources else self
        public = vars(first).get("__all__") or dir(first)
        added = [m for m in names.CHANGED.get(self.__name__, ()) if m not in names.BUILTIN_ALIASES]
        return [m for m in {*public, *added} if not m.startswith("_") and m != "estimator"]


def serve(name: str) -> ModuleType:
    """What `import name` gives the user's code. Each parent gains its child, as on any import."""
    parent, _, child = name.rpartition(".")
    above = serve(parent) if parent else None
    module = _load(name)
    if above and child not in vars(above) and not hasattr(above, child):
        setattr(above, child, module)
    return module


def import_from(name: str, member: str) -> Any:
    """What `from name import member` gives. An error keeps the module's own advice."""
    try:
        return getattr(serve(name), member)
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
        _served[name] = _build(name)
    return _served[name]


def _current_name(name: str) -> str:
    parts = name.split(".")
    for length in range(1, len(parts) + 1):
        if new := names.RENAMED.get(".".join(parts[:length])):
            renamed = ".".join([new, *parts[length:]])
            return _current_name(renamed)
    return name


def _build(name: str) -> ModuleType:
    top, _, rest = name.partition(".")
    first, _, below = rest.partition(".")
    if top == "tensorflow_estimator" or (top, first) == ("tensorflow", "estimator"):
        extra.require_estimator()
    if top.startswith("tensorflow"):
        importlib.import_module("tensorflow")
    if (top, first) == ("tensorflow", "contrib"):
        contrib = importlib.import_module("monitrain.tf1.contrib")
        return contrib.load(below)
    if (top, first) == ("tensorflow", "keras"):
        sources = _keras_sources(name)
    else:
        sources = list(filter(None, [_real(name)]))
        if sources and not _changed_members(name):
            return sources[0]
    if not sources and not _changed_members(name):
        advice = names.GONE.get(name)
        raise ModuleNotFoundError(
            f"No module named {name!r}{f'. {advice}' if advice else ''}", name=name
        )
    return View(name, sources)


def _real(name: str) -> ModuleType | None:
    """The module of today that `name` stands for."""
    top, *parts = name.split(".")
    if source := names.SOURCES.get(name):
        return importlib.import_module(source)
    if top != "tensorflow" or (parts and parts[0] in _REAL):
        return _optional(name) if parts else importlib.import_module(name)
    # The public API is a tree of attributes, not all of which can be imported.
    found = getattr(_real(name.rpartition(".")[0]), parts[-1], None)
    return found if isinstance(found, ModuleType) else _optional(name)


def _keras_sources(name: str) -> list[ModuleType]:
    """The public module, then the private one: old code imports from both by the same path."""
    rest, package = name.removeprefix("tensorflow.keras"), extra.keras_package()
    places = [f"api._v1.keras{rest}", *names.KERAS_SOURCES.get(rest[1:], ()), f"src{rest}"]
    return list(filter(None, (_optional(f"{package}.{place}") for place in places)))


def _optional(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise


def _is_about(error: ModuleNotFoundError, name: str) -> bool:
    """Whether `name` is what is missing, and not something that it imports."""
    return error.name is None or f"{_current_name(name)}.".startswith(f"{error.name}.")


@functools.cache
def _changed_members(name: str) -> frozenset[str]:
    """The members that differ from today's, or that lead to a module that does."""
    listed = (*names.CHANGED, *names.RENAMED, *names.SOURCES, *names.BUILT_APART)
    below = (other[len(name) + 1 :] for other in listed if other.startswith(f"{name}."))
    return frozenset([*names.CHANGED.get(name, ()), *(rest.partition(".")[0] for rest in below)])


def _unpickle(name: str) -> ModuleType:
    importlib.import_module("monitrain.tf1").enable()
    return serve(name)
