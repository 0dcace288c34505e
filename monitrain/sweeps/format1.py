"""Finds the trials of a sweep that monitrain 0.1.0 stored. No other sweep runs this code.

Those trials list no source files. Their identity is a digest of all the bytecode that the build
function could reach, so only the same digest shows that they are still current.
"""

import contextlib
import dataclasses
import dis
import importlib
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from absl import flags

from monitrain.sweeps.fingerprint import Fingerprint, is_library
from monitrain.sweeps.grid import TrialSpec, identify

_LOADERS = {"import_module", "__import__", "spec_from_file_location", "run_path", "run_module"}
_LOADERS |= {"exec", "locate", "load_module", "resolve_name"}


def with_old_identities(
    specs: list[TrialSpec], shared: list[Any], params: Mapping[str, Any]
) -> Iterator[TrialSpec]:
    """Not for a trial that may load code by a computed name, or that reads a flag of the grid."""
    common = _BytecodeFingerprint(shared)
    for spec in specs:
        identity, family, own = identify({**params, **spec.params}, spec.config, common)
        unsure = own.names & _LOADERS or spec.flags.keys() & own.flags
        yield spec if unsure else dataclasses.replace(spec, old=(identity, family))


class _BytecodeFingerprint(Fingerprint):
    def _constants(self, code: CodeType) -> tuple[Any, ...]:
        return _constants(code)

    def _users_function(self, function: FunctionType) -> Iterator[Any]:
        yield function.__code__, vars(function)
        scope = function.__globals__
        steps = _instructions(function.__code__)
        read = (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        for name in dict.fromkeys(read):
            if name in scope:
                yield scope[name]
            elif name == "globals":
                yield sys.modules.get(scope.get("__name__", ""))
        yield from _imported(function.__code__, scope.get("__package__"))


def _constants(code: CodeType) -> tuple[Any, ...]:
    """Less the line number that Python 3.13 puts in a class's body, as moving code is no change."""
    steps = list(dis.get_instructions(code)) if "__firstlineno__" in code.co_names else []
    loads = [step.arg for step in steps if step.opcode in dis.hasconst]
    pairs = itertools.pairwise(steps)
    lines = {a.arg for a, b in pairs if a.opname == "LOAD_CONST" and b.argval == "__firstlineno__"}
    unshared = {place for place in lines if loads.count(place) == 1}
    return tuple(None if i in unshared else each for i, each in enumerate(code.co_consts))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _imported(code: CodeType, package: str | None) -> Iterator[Any]:
    """The modules that `code` imports as it runs. Of the libraries only absl is loaded."""
    steps = list(_instructions(code))
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname != "IMPORT_NAME":
            continue
        yield step.argval.split(".")
        if step.argval.startswith("absl"):
            yield flags.FLAGS
        elif level.argval or not is_library(step.argval):
            scope = {"__package__": package}
            with contextlib.suppress(ImportError):  # The trial reports it, if it gets there.
                yield importlib.__import__(step.argval, scope, {}, members.argval, level.argval)
