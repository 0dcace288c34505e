"""`monitrain run --check`: the names in a program that will not resolve. It runs nothing."""

import dataclasses
import difflib
import functools
import inspect
import os
import warnings
from pathlib import Path

from monitrain.errors import UsageError
from monitrain.tf1 import enable, modules, python2
from monitrain.tf1.sources import Program
from monitrain.tf1.uses import Reader, Use


@dataclasses.dataclass(frozen=True, order=True)
class Problem:
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


@dataclasses.dataclass
class Report:
    files: int
    problems: list[Problem]
    guarded: list[Problem]
    """Those that the program may be ready for."""

    def __str__(self) -> str:
        lines = list(map(str, self.problems))
        if self.guarded:
            lines.append("Under a `try` or a test of the version, so perhaps harmless:")
            lines.extend(f"  {problem}" for problem in self.guarded)
        found = _count(len(self.problems), "problem") if self.problems else "No problems"
        return "\n".join([*lines, f"{found} in {_count(self.files, 'file')}."])


def check_script(script: str) -> Report:
    """Check a script and the files that it imports, or every file in a directory."""
    enable()
    path = Path(script).resolve()
    program = Program(path if path.is_dir() else path.parent)
    if path.is_dir():
        program.add_all()
    else:
        program.add(path)
    return _check(program)


def check_module(module: str) -> Report:
    enable(libraries=[module.partition(".")[0]])
    program = Program(Path.cwd())
    files = program.find(f"{module}.__main__")
    last = module.rpartition(".")[2]
    if not files or files[-1].stem not in (last, "__main__"):
        raise UsageError(f"There is no module {module!r} to run, in this directory or installed.")
    for path in files:
        program.add(path)
    return _check(program)


def _check(program: Program) -> Report:
    reader = Reader(program)
    found: dict[bool, set[Problem]] = {False: set(), True: set()}
    uses = {source: list(reader.uses(source)) for source in program.sources.values()}
    for source, its_uses in uses.items():
        file = os.path.relpath(source.path)
        if error := source.error:
            advice = f" {python2.ADVICE}" if python2.is_cause_of(error) else ""
            sentence = error.msg if error.msg.endswith((".", "?")) else f"{error.msg}."
            found[False].add(Problem(file, error.lineno or 1, sentence + advice))
        for use in its_uses:  # Imports first: `import a.b` is what gives `a` its `b`.
            if use.is_import:
                _failure(use.names[0], True)
    for source, its_uses in uses.items():
        for use in its_uses:
            if message := _problem(use, reader.assigned):
                found[use.guarded].add(Problem(os.path.relpath(source.path), use.line, message))
    return Report(len(uses), sorted(found[False]), sorted(found[True]))


def _problem(use: Use, assigned: set[str]) -> str | None:
    failures = [_failure(name, use.is_import) for name in use.names]
    first = failures[0]
    if not first or not all(failures) or first[0] in assigned:
        return None
    return first[1]


@functools.cache
def _failure(name: str, is_import: bool) -> tuple[str, str] | None:
    """The shortest part of `name` that does not resolve, and what to do about it."""
    top, *members = name.split(".")
    if top in python2.MODULES if is_import else name in python2.BUILTINS:
        return top, f"{top}: {python2.ADVICE}"
    if top == "dict" and (successor := python2.DICT_METHODS.get(".".join(members))):
        return name, f"{name}: Only Python 2 has this method. Use {successor}."
    if top not in modules.PACKAGES:
        return None
    reached = top
    value: object = None
    try:
        with warnings.catch_warnings(action="ignore"):
            value = modules.serve(top)
            for member in members:
                if not inspect.ismodule(value) and not inspect.isclass(value):
                    break  # An object, such as FLAGS, gains attributes as the program runs.
                parent, reached = reached, f"{reached}.{member}"
                value = _imported(parent, member) if is_import else getattr(value, member)
    except (AttributeError, ImportError) as error:
        return reached, f"{reached}: {_advice(error, reached, value)}"
    return None


def _imported(parent: str, member: str) -> object:
    """The module first: a function may hide one of its name, which an import still goes through."""
    try:
        return modules.serve(f"{parent}.{member}")
    except ImportError:
        return modules.import_from(parent, member)


def _advice(error: Exception, name: str, parent: object) -> str:
    message = " ".join(str(error).split())
    if message.startswith("cannot import name"):
        message = message.partition(": ")[2]
    if ". " in message:
        return message
    if parent is None:
        return f"{message}. Install it."
    message = "There is no such name"
    close = difflib.get_close_matches(name.rpartition(".")[2], dir(parent), n=1, cutoff=0.8)
    if close:
        return f"{message}. Did you mean {close[0]!r}?"
    if name.startswith("tensorflow.python."):
        return f"{message}. It was private. Use the public API, or copy it from TensorFlow 1.15."
    return f"{message}. Check the spelling, or see that package's release notes for its successor."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
