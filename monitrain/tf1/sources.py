"""Finds the files of a program by following its imports, without running any of them."""

import ast
import dataclasses
import importlib.machinery
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from monitrain.tf1 import imports, modules

_DYNAMIC = ("import_module", "__import__")


@dataclasses.dataclass(eq=False)
class Source:
    path: Path
    tree: ast.Module
    error: SyntaxError | None = None


class Program:
    """The user's files that a script can reach. Python searches `root` first."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._files = list(_python_files(root))
        self.sources: dict[Path, Source] = {}

    def add(self, path: Path) -> None:
        waiting = [path]
        while waiting:
            if (path := waiting.pop().resolve()) not in self.sources:
                source = self.sources[path] = _parse(path)
                waiting.extend(self._imported_by(source))

    def add_all(self) -> None:
        for path in self._files:
            self.add(path)

    def find(self, module: str, level: int = 0, importer: Path | None = None) -> list[Path]:
        """The files that importing `module` runs, the packages' first, if it is the user's."""
        if level and importer:
            package = importer.parents[min(level, len(importer.parents)) - 1]
            if not module:
                return list(filter(Path.is_file, [package / "__init__.py"]))
            return _search(module, [str(package)]) or []
        found = _search(module, [str(self._root), *sys.path])
        if found is not None:
            return [path for path in found if imports.is_users(module, str(path))]
        top = module.partition(".")[0]
        if top in modules.PACKAGES or top in sys.stdlib_module_names:
            return []
        # Programs add to sys.path as they run: mostly their own directories, and the one above.
        places = [*sorted({path.parent for path in self._files}), self._root.parent, Path.cwd()]
        return next(filter(None, (_search(module, [str(place)]) for place in places)), [])

    def _imported_by(self, source: Source) -> Iterator[Path]:
        for node in ast.walk(source.tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from self.find(alias.name)
            elif isinstance(node, ast.ImportFrom):
                for name in ("", *(alias.name for alias in node.names)):
                    module = ".".join(filter(None, [node.module, name]))
                    yield from self.find(module, node.level, source.path)
            elif isinstance(node, ast.Call) and _last_name(node.func) in _DYNAMIC and node.args:
                first = node.args[0]
                if isinstance(first, ast.Constant) and isinstance(first.value, str):
                    yield from self.find(first.value)
                else:  # It could be any of them.
                    yield from self._files


def _last_name(node: ast.expr) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _search(module: str, places: list[str]) -> list[Path] | None:
    """The source files along `module`, as far as it exists, or None if its top does not."""
    files: list[Path] = []
    for depth, part in enumerate(module.split(".")):
        spec = importlib.machinery.PathFinder.find_spec(part, places) if part else None
        if not spec:
            return files if depth else None
        if spec.origin and spec.origin.endswith(".py"):
            files.append(Path(spec.origin))
        if spec.origin:
            places = list(spec.submodule_search_locations or ())
        else:  # A package with no __init__.py.
            places = [os.path.join(place, part) for place in places]
    return files


def _python_files(root: Path) -> Iterator[Path]:
    for directory, children, files in os.walk(root):
        if "pyvenv.cfg" in files or "conda-meta" in children:
            children.clear()
            continue
        children[:] = sorted(name for name in children if not name.startswith((".", "__")))
        paths = (Path(directory, name) for name in sorted(files) if name.endswith(".py"))
        yield from filter(Path.is_file, paths)


def _parse(path: Path) -> Source:
    try:
        with warnings.catch_warnings(action="ignore"):
            return Source(path, ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError, OSError) as error:
        problem = error if isinstance(error, SyntaxError) else SyntaxError(str(error))
        return Source(path, ast.Module([], []), problem)
