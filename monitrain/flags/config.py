"""One flag for each of `Config`'s fields."""

import dataclasses
import os
import sys
from collections.abc import Mapping
from typing import Any

from absl import flags

from monitrain.config import Config, WarmStart
from monitrain.errors import UsageError, unknown_name
from monitrain.flags.values import Parser, Serializer, parser_for

_WARM = {f"warm_start_{field.name}": field for field in dataclasses.fields(WarmStart)[1:]}
FIELDS: dict[str, dataclasses.Field[Any]] = {
    name: field
    for option in dataclasses.fields(Config)
    for name, field in {
        option.name: option,
        **(_WARM if option.name == "warm_start" else {}),
    }.items()
}
"""The field behind each flag."""


class ConfigFlags:
    """What `define` returns."""

    def __init__(self, flag_values: flags.FlagValues, defaults: Mapping[str, Any]) -> None:
        self._flag_values = flag_values
        self._defaults = defaults

    def config(self, **overrides: Any) -> Config:
        """The `Config` that the parsed flags describe, with `overrides` in place of theirs."""
        values = {name: self._value(name) for name in FIELDS}
        parts = {field.name: values.pop(name) for name, field in _WARM.items()}
        if values["warm_start"]:
            values["warm_start"] = WarmStart(values["warm_start"], **parts)
        elif stray := [name for name, patterns in parts.items() if patterns]:
            raise UsageError(f"--warm_start_{stray[0]} needs --warm_start, the weights to load.")
        return Config(**{**values, **overrides})

    def _value(self, name: str) -> Any:
        flag, kind = self._flag_values[name], FIELDS[name].metadata["kind"]
        value = getattr(self._flag_values, name)  # Raises if the flags have not been parsed.
        if not isinstance(flag.parser, Parser):  # The user's own flag.
            means_something_else = flag.boolean != (kind is bool)
            if means_something_else or value in (None, ""):
                return self._defaults[name]
        return list(filter(None, value)) if isinstance(value, list) else value


def define(flag_values: flags.FlagValues = flags.FLAGS, **defaults: Any) -> ConfigFlags:
    """Define a flag for each field of `Config`, and return a holder whose `config()` reads them.

    Where you define a flag of the same name, before or after, yours stays and gives the field
    its value.

    Args:
        flag_values: Where to define them.
        **defaults: Fields whose default should differ from `Config`'s, as in `epochs=10`.
    """
    options = [field.name for field in dataclasses.fields(Config)]
    for name in defaults.keys() - options:
        raise UsageError(unknown_name("Config field", name, options))
    values = flattened(dataclasses.asdict(Config(**defaults)))
    # absl's --help shows only the flags of the main module, which it knows by its path.
    caller = sys._getframe(1).f_globals.get("__name__", "__main__")
    for name, field in FIELDS.items():
        if name not in flag_values:
            flag = _flag(name, field, values[name])
            flags.DEFINE_flag(flag, flag_values, sys.argv[0] if caller == "__main__" else caller)
            flag_values.register_key_flag_for_module(sys.argv[0], flag)
    return ConfigFlags(flag_values, values)


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """A `Config`'s fields, as `dataclasses.asdict` gives them, by the names of their flags."""
    warm = config.get("warm_start") or {}
    parts = {name: warm.get(field.name, ()) for name, field in _WARM.items()}
    return {**config, "warm_start": warm.get("source"), **parts}


def _flag(name: str, field: dataclasses.Field[Any], default: Any) -> flags.Flag:
    kind, text = field.metadata["kind"], field.metadata["help"]
    if kind is tuple:  # Repeated rather than split, as a pattern may hold a comma.
        patterns = Parser(label="PATTERN", convert=str)
        return flags.MultiFlag(
            patterns, Serializer(), name, list(default), text, allow_override=True
        )
    if kind in (str, WarmStart):
        parser = Parser(label="PATH", convert=lambda path: os.path.expanduser(path) or None)
    else:
        typed = parser_for(kind | None if "None" in str(field.type) else kind)
        assert typed
        parser = typed
    return flags.Flag(
        parser, Serializer(), name, default, text, boolean=parser.boolean, allow_override=True
    )
