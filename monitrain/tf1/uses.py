"""Reads from a program's source which names it takes from imported modules, and where."""

import ast
import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Iterator

from monitrain.tf1 import python2
from monitrain.tf1.sources import Program, Source

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FEATURE_TEST = re.compile(r"\b(hasattr|getattr|dir)\(|version|\bPY[23]\b|\bis_tf", re.IGNORECASE)
_CATCHES = re.compile(r"\b(Attribute|Import|ModuleNotFound|Name)Error\b|\b(Base)?Exception\b")

# A name's value: an imported dotted name, an expression to follow, or None for anything else.
Scope = dict[str, list[str | ast.expr | None]]


@dataclasses.dataclass(frozen=True)
class Use:
    line: int
    names: tuple[str, ...]
    """Dotted names, of which one must exist: a file may import `tf` in several ways."""
    is_import: bool = False
    guarded: bool = False
    """Under a `try` or a test of the version, so the program may be ready for it to fail."""


class Reader:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._scope = functools.cache(_bindings)
        self.assigned: set[str] = set()
        """Names that the program adds itself, as by `tf.select = tf.where`."""

    def uses(self, source: Source) -> Iterator[Use]:
        waiting: list[tuple[ast.AST, tuple[ast.AST, ...], bool]] = [(source.tree, (), False)]
        while waiting:
            node, scopes, guarded = waiting.pop()
            if isinstance(node, (ast.Module, *_SCOPES)):
                # A method does not see the names of its class.
                scopes = (node, *(scope for scope in scopes if not isinstance(scope, ast.ClassDef)))
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = _imported(node, alias)
                    if not (guarded and name.partition(".")[0] in python2.MODULES):
                        yield Use(alias.lineno, (name.removesuffix(".*"),), True, guarded)
            elif isinstance(node, ast.Attribute) and (names := self._names(node, scopes, source)):
                if isinstance(node.ctx, ast.Store):
                    self.assigned.update(names)
                else:
                    yield Use(node.lineno, names, False, guarded)
                continue
            elif isinstance(node, ast.Name) and self._is_python_2(node.id, scopes, source):
                if not guarded:  # Guarded, it is how a program supports both Pythons.
                    yield Use(node.lineno, (node.id,))
            elif isinstance(node, ast.Call) and not guarded and (method := _dict_method(node)):
                yield Use(node.lineno, (f"dict.{method}",))
            elif isinstance(node, ast.FunctionDef) and node.name in python2.DICT_METHODS:
                self.assigned.add(f"dict.{node.name}")  # The calls may be of the program's own.
            guarded = guarded or _is_guard(node)
            waiting.extend((child, scopes, guarded) for child in ast.iter_child_nodes(node))

    def _is_python_2(self, name: str, scopes: tuple[ast.AST, ...], source: Source) -> bool:
        return name in python2.BUILTINS and self._lookup(name, scopes, source, frozenset()) is None

    def _names(
        self,
        node: ast.expr,
        scopes: tuple[ast.AST, ...],
        source: Source,
        seen: frozenset = frozenset(),
    ) -> tuple[str, ...]:
        """The dotted names that an expression may stand for; none if it may be something else."""
        if isinstance(node, ast.Attribute):
            return tuple(f"{n}.{node.attr}" for n in self._names(node.value, scopes, source, seen))
        if isinstance(node, ast.Name):
            return self._lookup(node.id, scopes, source, seen) or ()
        return ()

    def _lookup(
        self, name: str, scopes: tuple[ast.AST, ...], source: Source, seen: frozenset
    ) -> tuple[str, ...] | None:
        """As `_names`, or None if nothing binds `name`."""
        if (name, scopes[0]) in seen:
            return None
        seen |= {(name, scopes[0])}
        for depth, scope in enumerate(scopes):
            if values := self._scope(scope).get(name):
                found = [self._follow(value, scopes[depth:], source, seen) for value in values]
                return tuple(dict.fromkeys(sum(found, ()))) if all(found) else ()
        for star in reversed(self._scope(source.tree).get("*", [])):
            other = self._source_of(str(star).removesuffix(".*"), source)
            if other and (names := self._lookup(name, (other.tree,), other, seen)) is not None:
                return names
        return None

    def _follow(
        self,
        value: str | ast.expr | None,
        scopes: tuple[ast.AST, ...],
        source: Source,
        seen: frozenset,
    ) -> tuple[str, ...]:
        if not isinstance(value, str):
            return self._names(value, scopes, source, seen) if value else ()
        module, _, member = value.rpartition(".")
        if other := self._source_of(module, source):  # As in `from utils import tf`.
            return self._lookup(member, (other.tree,), other, seen) or ()
        return (value,)

    def _source_of(self, module: str, importer: Source) -> Source | None:
        name = module.lstrip(".")
        files = self._program.find(name, len(module) - len(name), importer.path) if name else []
        return self._program.sources.get(files[-1].resolve()) if files else None


def _imported(node: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
    if isinstance(node, ast.Import):
        return alias.name
    return "." * node.level + ".".join(filter(None, [node.module, alias.name]))


def _dict_method(node: ast.Call) -> str | None:
    """The method of Python 2's dict that this calls. `six.iteritems(d)` has one argument more."""
    if isinstance(node.func, ast.Attribute):
        name = node.func.attr
        if name in python2.DICT_METHODS and len(node.args) == (name == "has_key"):
            return name
    return None


def _bindings(scope: ast.AST) -> Scope:
    bound: Scope = defaultdict(list)
    waiting = list(ast.iter_child_nodes(scope))
    while waiting:
        match node := waiting.pop():
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    whole = isinstance(node, ast.Import) and not alias.asname
                    top = alias.name.partition(".")[0]
                    bound[alias.asname or top].append(top if whole else _imported(node, alias))
                continue
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Attribute() | ast.Name()):
                bound[name].append(node.value)
                continue
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                bound[name].append(None)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.ExceptHandler():
                bound[node.name or ""].append(None)
        if not isinstance(node, _SCOPES):
            waiting.extend(ast.iter_child_nodes(node))
    return dict(bound)


def _is_guard(node: ast.AST) -> bool:
    if isinstance(node, ast.Try):
        return any(not h.type or _CATCHES.search(ast.unparse(h.type)) for h in node.handlers)
    return isinstance(node, ast.If | ast.IfExp) and bool(
        _FEATURE_TEST.search(ast.unparse(node.test))
    )
