"""From a type annotation to an absl parser for it."""

import ast
import collections.abc
import contextlib
import decimal
import enum
import os
import pathlib
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from absl import flags

_SEQUENCES = (tuple, list, collections.abc.Sequence, collections.abc.Iterable)


class Parser(flags.ArgumentParser):
    """Turns a flag's text into a value. `label` names the type in help and in errors."""

    def __init__(self, *, label: str, convert: Callable[[str], Any]) -> None:
        self.label = label
        self.syntactic_help = "" if self.boolean else label  # What absl's help shows.
        self._convert = convert

    def parse(self, argument: Any) -> Any:
        if not isinstance(argument, str):
            return argument
        try:
            return self._convert(argument)
        except (ValueError, ArithmeticError):
            raise ValueError(f"it takes {self.label}") from None

    def flag_type(self) -> str:
        return self.label

    @property
    def boolean(self) -> bool:
        return self.label.removesuffix("|none") == "true|false"


class Serializer(flags.ArgumentSerializer):
    def serialize(self, value: Any) -> str:
        return as_text(value)


def as_text(value: Any) -> str:
    """What to type to get `value`."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list | tuple):
        return ",".join(map(as_text, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def parser_for(kind: Any) -> Parser | None:
    """The parser for an annotation, or None if no text can stand for such a value."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is typing.Annotated:
        return parser_for(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return _either(arguments)
    if origin is typing.Literal:
        return _choice({as_text(choice): choice for choice in arguments})
    if origin in _SEQUENCES:
        return _sequence(list if origin is list else tuple, arguments, fixed=origin is tuple)
    if origin is Any:
        return Parser(label="VALUE", convert=_literal)
    if not isinstance(origin, type):
        return None
    if issubclass(origin, enum.Enum):
        return _choice({**{as_text(m.value): m for m in origin}, **origin.__members__})
    if issubclass(origin, os.PathLike):
        return Parser(label="PATH", convert=pathlib.Path)
    plain: dict[type, tuple[str, Callable[[str], Any]]] = {
        bool: ("true|false", _boolean),
        int: ("INTEGER", _integer),
        float: ("NUMBER", float),
        str: ("TEXT", str),
    }
    return Parser(label=plain[origin][0], convert=plain[origin][1]) if origin in plain else None


def _boolean(text: str) -> bool:
    word = text.lower()
    return word in ("yes", "on") or (
        word not in ("no", "off") and flags.BooleanParser().parse(word)
    )


def _integer(text: str) -> int:
    """Takes 1e6 too."""
    number = decimal.Decimal(text)
    if number.adjusted() > 100 or number != number.to_integral_value():
        raise ValueError(text)
    return int(number)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError, TypeError):
        return text


def _choice(choices: Mapping[str, Any]) -> Parser:
    def convert(text: str) -> Any:
        folded = {name.lower(): value for name, value in choices.items()}
        if text.lower() not in folded:
            raise ValueError(text)
        return choices.get(text, folded[text.lower()])

    names = dict.fromkeys(as_text(value).lower() for value in choices.values())
    return Parser(label="|".join(names), convert=convert)


def _either(kinds: tuple[Any, ...]) -> Parser | None:
    # Any text is a str, so that comes last.
    parsers = [p for kind in sorted(kinds, key=lambda k: k is str) if (p := parser_for(kind))]
    optional = type(None) in kinds

    def convert(text: str) -> Any:
        if optional and text.lower() in ("none", ""):
            return None
        for parser in parsers[:-1]:
            with contextlib.suppress(ValueError):
                return parser.parse(text)
        return parsers[-1].parse(text)

    label = "|".join(parser.label for parser in parsers) + "|none" * optional
    return Parser(label=label, convert=convert) if parsers else None


def _sequence(make: type, kinds: tuple[Any, ...], *, fixed: bool) -> Parser | None:
    fixed = fixed and bool(kinds) and ... not in kinds
    kinds = kinds if fixed else kinds[:1] or (Any,)
    if any((typing.get_origin(kind) or kind) in _SEQUENCES for kind in kinds):
        return parser_for(Any)  # Nested, so written as in Python.
    parsers = [parser for kind in kinds if (parser := parser_for(kind))]

    def convert(text: str) -> Any:
        inner = text.strip("()[] ").removesuffix(",")
        items = [item.strip(" '\"") for item in inner.split(",")] if inner else []
        each = parsers if fixed else parsers * len(items)
        return make(parser.parse(item) for parser, item in zip(each, items, strict=True))

    label = ",".join(parser.label for parser in parsers) + ",..." * (not fixed)
    return Parser(label=label, convert=convert) if len(parsers) == len(kinds) else None
