"""A digest of what a sweep sends to its trials, which is the same in every process.

It covers what no source file shows: data, closures, the functions of a script or a notebook, and
variables that the script has set. Whatever is not sent, the trial gets from files, which
`sources.py` records. A pickle will not do, as it holds line numbers and the order of sets. Stored
trials are found by this digest, so a change in how it is computed orphans them.
"""

import contextlib
import copyreg
import functools
import hashlib
import importlib.util
import io
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
from absl import flags

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
REFLECTION = {"getattr", "vars", "globals", "eval", "__dict__", "flag_values_dict"}
_BOOKKEEPING = {"__dict__", "__doc__", "__firstlineno__", "__slotnames__", "__weakref__"}
_LIBRARIES = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)))
_BLOCK = 1 << 20  # Elements hashed at a time, so that no array is copied whole.


class Fingerprint:
    """Code that a trial can import counts by its name, and all else by its value.

    Attributes:
        digest: Of `value` and everything that it reaches.
        names: Every identifier met, in code, in strings and in the names of libraries.
        modules: The user's modules that were reached, by name.
        variables: The `(module or class, name)` pairs in `names`. Only these are sent.
        globals: The names of the globals that are sent with functions.
        flags: The absl flags in `names`.
        environment: The environment variables in `names`.
    """

    def __init__(self, value: Any, base: "Fingerprint | None" = None) -> None:
        self.names: set[str] = set(base.names if base else ())
        self.modules: dict[str, ModuleType] = {}
        self.variables: set[tuple[Any, str]] = set()
        self.globals: set[str] = set()
        self.flags: set[str] = set(base.flags if base else ())
        self.environment: dict[str, str] = {}
        self._namespaces: dict[int, Any] = dict(base._namespaces if base else {})
        self._known: dict[int, tuple[Any, bytes]] = {}
        self._read: set[tuple[int, str]] = set(base._read if base else ())
        self.digest = _hash([self._of(value), *self._attributes()]).hex()

    def _of(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            if type(value) is str and value.isidentifier():
                self.names.add(value)
            return _hash([value, b"bytes"] if type(value) is bytes else [ascii(value).encode()])
        if id(value) not in self._known:
            self._known[id(value)] = (value, b"cycle")  # Held, so that its id is not used again.
            self._known[id(value)] = (value, _hash(self._pieces(value)))
        return self._known[id(value)][1]

    def _pieces(self, value: Any) -> Iterable[Any]:
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return _blocks(value)
        if type(value) in (set, frozenset):
            return [b"set", *map(self._of, sorted(value, key=lambda v: Fingerprint(v).digest))]
        return map(self._of, self._parts(value))

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind in (list, tuple):
            return [kind.__name__, *value]
        if kind in (dict, MappingProxyType):
            return ["dict", *value.items()]
        if kind is CodeType:
            arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            handlers = value.co_exceptiontable
            return [value.co_code, self._constants(value), value.co_names, handlers, arguments]
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            if self._is_users(value.__name__):
                self._namespaces[id(value)] = value
            return ["module", value.__name__]
        if isinstance(value, flags.FlagValues):
            self._namespaces[id(value)] = value
            return ["flags"]
        if kind is property:
            return [value.fget, value.fset]
        if kind is functools.cached_property:
            return [value.func]
        return self._object(value)

    def _constants(self, code: CodeType) -> tuple[Any, ...]:
        return code.co_consts

    def _function(self, function: FunctionType) -> Iterator[Any]:
        yield function.__defaults__, function.__kwdefaults__
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # Not assigned yet.
                yield cell.cell_contents
        if self._is_users(function.__globals__.get("__name__", "")):
            yield from self._users_function(function)
        else:
            yield function.__module__, function.__qualname__

    def _users_function(self, function: FunctionType) -> Iterator[Any]:
        self._of(function.__code__)  # For its names.
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        importable = module is not None and is_importable(module)
        if importable:
            yield module
        if importable and _how_sent(function) is NotImplemented:
            yield function.__qualname__
        else:
            sent = _globals_sent(function)
            self.globals.update(name for name, _ in sent)
            yield function.__code__, vars(function), sent
        # It may import, as it runs, what the script has imported and changed.
        yield [sys.modules.get(name) for name in _imports(function.__code__)]
        yield flags.FLAGS if "FLAGS" in self.names else None

    def _class(self, kind: type) -> Iterator[Any]:
        yield kind.__module__, kind.__qualname__
        if self._is_users(kind.__module__):
            yield kind.__bases__
            for name, value in sorted(vars(kind).items()):
                if name not in _BOOKKEEPING:
                    yield name, value
                    if not name.startswith("_") and not hasattr(value, "__get__"):
                        self.variables.add((kind, name))

    def _object(self, value: Any) -> Iterator[Any]:
        yield type(value)
        if callable(value) or isinstance(value, classmethod):
            yield getattr(value, "__wrapped__", None)
            if hasattr(value, "python_function"):  # The rest of a `tf.function` is caches.
                return
        if type(value).__reduce__ is not object.__reduce__ and hasattr(type(value), "get_config"):
            # Keras's own pickle has the time of day in it.
            yield value.get_config(), [np.asarray(v) for v in getattr(value, "variables", ())]
            return
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # A lock or an open file, say, which only its type describes.
            return
        for part in [recipe.encode()] if isinstance(recipe, str) else recipe:
            yield list(part) if isinstance(part, Iterator) else part

    def _attributes(self) -> Iterator[bytes]:
        """What the code can read from modules, flags and the environment."""
        while unread := [
            (space, name)
            for space in list(self._namespaces.values())
            for name in self._readable(space)
            if (id(space), name) not in self._read
        ]:
            for space, name in unread:
                self._read.add((id(space), name))
                if isinstance(space, ModuleType):
                    self.variables.add((space, name))
                    yield self._of((name, vars(space)[name]))
                else:
                    self.flags.add(name)
                    yield self._of((name, flag_value(space, name)))
        if self.names & {"environ", "getenv"}:
            self.environment = {k: v for k, v in sorted(os.environ.items()) if k in self.names}
            yield self._of(self.environment)

    def _readable(self, space: Any) -> list[str]:
        if isinstance(space, ModuleType):
            names = {name for name in vars(space) if not name.startswith("__")}
        else:
            defined = space.flags_by_module_dict().items()
            theirs = {f.name for module, each in defined if is_library(module) for f in each}
            names = {*dir(space)} - (theirs - self.names)
        return sorted(names if self.names & REFLECTION else names & self.names)

    def _is_users(self, name: str) -> bool:
        if is_library(name):
            self.names.update(name.split("."))
            return False
        if name in sys.modules:
            self.modules[name] = sys.modules[name]
        return True


def flag_value(values: flags.FlagValues, name: str) -> Any:
    try:
        return getattr(values, name)  # This makes `tf.compat.v1.flags` parse the command line.
    except flags.UnparsedFlagAccessError:
        return values[name].value


def is_library(name: str) -> bool:
    """Whether a module is installed software, as opposed to the user's work in progress."""
    top = str(name).partition(".")[0]
    if top == "__main__":
        return False
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # Made at run time.
        return False
    places = spec and [spec.origin, *(spec.submodule_search_locations or ())]
    return any(is_installed(place) for place in places or () if place)


@functools.cache
def is_installed(place: str) -> bool:
    """Whether a file belongs to Python, monitrain or an installed package."""
    return (
        place in ("built-in", "frozen")
        or place.startswith(tuple(library + os.sep for library in _LIBRARIES))
        or not {"site-packages", "dist-packages"}.isdisjoint(place.split(os.sep))
    )


def is_importable(module: ModuleType) -> bool:
    """Whether another process would find this module by its name."""
    top = module.__name__.partition(".")[0]
    specs = (finder.find_spec(top, None) for finder in sys.meta_path)
    spec = next(filter(None, specs), None)
    file = getattr(sys.modules.get(top), "__file__", None)
    return top != "__main__" and spec is not None and spec.origin == file


def _how_sent(function: FunctionType) -> Any:
    """cloudpickle's recipe for it, or `NotImplemented` if it goes by name."""
    return cloudpickle.Pickler(io.BytesIO()).reducer_override(function)


def _globals_sent(function: FunctionType) -> list[tuple[str, Any]]:
    nameless = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    _, state = _how_sent(nameless)[2]
    return sorted(state["__globals__"].items())


def _imports(code: CodeType) -> Iterator[str]:
    """The modules that `code` names, if they are the user's and are loaded."""
    for name in code.co_names:
        if name in sys.modules and name != "__main__" and not is_library(name):
            yield from (name.partition(".")[0], name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imports(constant)


def _blocks(array: np.ndarray) -> Iterator[bytes]:
    yield f"{array.dtype.descr}{array.shape}".encode()
    rows = np.atleast_1d(array)
    count = max(1, _BLOCK * len(rows) // max(1, rows.size))
    for start in range(0, len(rows), count):
        yield rows[start : start + count].tobytes()


def _hash(pieces: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()
