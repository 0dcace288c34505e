"""Sends the user's import statements, and nobody else's, to `modules.serve`."""

import builtins
import functools
import importlib
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from monitrain.tf1 import modules

_STDLIB = Path(os.__file__).parent
_libraries: tuple[str, ...] = ()
_import = builtins.__import__
_import_module = importlib.import_module


def install() -> None:
    global _import
    _import = builtins.__import__
    builtins.__import__ = _import_statement
    importlib.import_module = _import_by_name


def set_libraries(names: Iterable[str]) -> None:
    global _libraries
    _libraries = tuple(f"{name}." for name in names)


def is_users(module: str, file: str | None) -> bool:
    """Whether this is TensorFlow 1 code: all is, but installed libraries that nobody named."""
    if module == "__main__" or f"{module}.".startswith(_libraries):
        return True
    if module.partition(".")[0] == "monitrain":
        return False
    return not file or not _is_installed(file)


@functools.cache
def _is_installed(file: str) -> bool:
    path = Path(os.path.abspath(file))
    if {"site-packages", "dist-packages"} & {*path.parts} or path.is_relative_to(_STDLIB):
        return True
    return any(path.relative_to(home).parts[0] in _installed_in(home) for home in path.parents)


@functools.cache
def _installed_in(directory: Path) -> frozenset[str]:
    """What `pip install --target` put here: the first part of each path that it recorded."""
    lines = (line for f in directory.glob("*.dist-info/RECORD") for line in f.read_bytes().split())
    return frozenset(os.fsdecode(re.split(b"[/,]", line)[0]) for line in lines)


def _is_users_frame(frame: FrameType) -> bool:
    """Code from no file, as `exec` runs, belongs to whoever ran it."""
    while not frame.f_globals.get("__file__") and frame.f_back:
        if frame.f_globals.get("__name__") == "__main__":  # A notebook's cell.
            break
        frame = frame.f_back
    return is_users(frame.f_globals.get("__name__") or "", frame.f_globals.get("__file__"))


def _import_statement(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    try:
        top = name.partition(".")[0]
        # Native code, such as pickle, passes an empty list and then looks in sys.modules.
        if level or top not in modules.PACKAGES or fromlist == []:
            return _import(name, globals, locals, fromlist, level)
        if not _is_users_frame(sys._getframe(1)):
            return _import(name, globals, locals, fromlist, level)
        module = modules.serve(name)
        for member in fromlist or ():
            if member != "*":
                modules.import_from(name, member)
        return module if fromlist else modules.serve(top)
    except BaseException as error:
        # Leave this frame out, so that a traceback reads as it does without monitrain.
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        raise


def _import_by_name(name: str, package: str | None = None) -> ModuleType:
    if name.partition(".")[0] in modules.PACKAGES and _is_users_frame(sys._getframe(1)):
        return modules.serve(name)
    return _import_module(name, package)
