"""Runs code when a module is imported, so that nothing loads before the program asks for it."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Wrapper = Callable[[], contextlib.AbstractContextManager[Any]]

_wrappers: defaultdict[str, list[Wrapper]] = defaultdict(list)
_preparations: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)


def before_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` when the module `name` is about to load, and is not yet in `sys.modules`."""
    _preparations[name].append(action)
    around_import(name, contextlib.nullcontext)


def around_import(name: str, wrapper: Wrapper) -> None:
    """Run the module `name` inside `wrapper()`. If it has run already, enter and leave now."""
    if name in sys.modules:
        with wrapper():
            return
    _wrappers[name].append(wrapper)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def after_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` once the module `name` has run, which may be now."""

    @contextlib.contextmanager
    def wrapper() -> Iterator[None]:
        yield
        action()

    around_import(name, wrapper)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _wrappers:
            return None
        others = (finder for finder in sys.meta_path if finder is not _Finder)
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec:
            create, execute = spec.loader.create_module, spec.loader.exec_module

            def create_prepared(spec: ModuleSpec) -> ModuleType | None:
                for action in _preparations.pop(name, ()):
                    action()
                return create(spec)

            def execute_wrapped(module: ModuleType) -> None:
                with contextlib.ExitStack() as stack:
                    for wrapper in _wrappers[name]:
                        stack.enter_context(wrapper())
                    execute(module)
                del _wrappers[name]

            spec.loader.create_module, spec.loader.exec_module = create_prepared, execute_wrapped
        return spec
