"""A function's parameters as typed flags."""

import contextlib
import dataclasses
import inspect
import re
import sys
import typing
from collections.abc import Callable
from typing import Any

from absl import flags

from monitrain.flags.values import Parser, Serializer, as_text, parser_for

_EMPTY = inspect.Parameter.empty


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A named parameter. `parser` is None if its value cannot be typed on a command line."""

    default: Any
    parser: Parser | None
    help: str

    @property
    def required(self) -> bool:
        return self.default is _EMPTY

    def flag(self, name: str) -> flags.Flag:
        """Its flag has no default, since the function knows its own."""
        assert self.parser
        default = "" if self.required else f" (default: {as_text(self.default)})"
        text = (self.help + default).strip() or "No default."
        return flags.Flag(self.parser, Serializer(), name, None, text, boolean=self.parser.boolean)


def parameters_of(function: Any) -> dict[str, Parameter]:
    """What `function` names, with types from annotations or else from defaults."""
    if not callable(function):
        return {}
    written = _as_written(function)
    described = re.findall(
        r"^( +)(\w+)(?: \(.*\))?: (.*(?:\n\1 +.*)*)", written.__doc__ or "", re.M
    )
    helps = {name: " ".join(text.split()) for _, name, text in described}
    return {
        name: Parameter(p.default, parser_for(_kind(p, written)), helps.get(name, ""))
        for name, p in inspect.signature(function).parameters.items()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and name != "specs"
    }


def _as_written(function: Callable[..., Any]) -> Any:
    """The function inside `Model.from_keras`, `functools.partial` and decorators."""
    for inner in ("make_model", "func", "__wrapped__"):
        if hasattr(function, inner):
            return _as_written(getattr(function, inner))
    return function


def _kind(parameter: inspect.Parameter, function: Any) -> Any:
    kind, default = parameter.annotation, parameter.default
    if kind is not _EMPTY:
        module = getattr(sys.modules.get(function.__module__), "__dict__", {})
        # One at a time, so that a name imported only for type checkers costs no other its type.
        alone = type("Alone", (), {"__annotations__": {"kind": kind}})
        with contextlib.suppress(NameError, AttributeError, TypeError, SyntaxError):
            kind = typing.get_type_hints(alone, getattr(function, "__globals__", module))["kind"]
            return kind | None if default is None else kind
    return _kind_of_value(default)


def _kind_of_value(value: Any) -> Any:
    if value is None or value is _EMPTY:
        return Any
    if type(value) is int and value in (0, 1):  # As in dropout=0.
        return int | float
    if isinstance(value, tuple | list):
        kinds = set(map(type, value))
        item = kinds.pop() if len(kinds) == 1 else Any
        return list[item] if isinstance(value, list) else tuple[item, ...]  # type: ignore[valid-type]
    return type(value)
