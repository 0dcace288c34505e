"""Watches a script parse its arguments, since many ignore a flag that they do not know."""

import argparse
import sys
from collections.abc import Mapping
from typing import Any

from absl import flags

from monitrain.errors import UsageError, unknown_name
from monitrain.sweeps import user_flags

_TRUTH = {"true": True, "1": True, "false": False, "0": False}


class GridFlags:
    """The `--name=value` arguments that the grid has added, by name."""

    def __init__(self, added: Mapping[str, str]) -> None:
        self._added = added
        self._options: set[str] = set()
        self._taken: set[str] = set()

    def watch(self) -> None:
        stock = argparse.ArgumentParser.parse_known_args

        def parse(parser: Any, args: Any = None, namespace: Any = None) -> Any:
            given = list(sys.argv[1:] if args is None else args)
            ours = {name: word for name, word in self._added.items() if word in given}
            actions = parser._option_string_actions
            self._options |= {option.lstrip("-") for option in actions} - {"h", "help"}
            for name, word in ours.items():  # A switch takes no value.
                action, value = actions.get(f"--{name}"), word.partition("=")[2].lower()
                if action and action.nargs == 0 and value in _TRUTH:
                    off = [f"--no-{name}"] if f"--no-{name}" in actions else []
                    given = [each for each in given if each not in (word, f"--{name}")]
                    given += [f"--{name}"] if _TRUTH[value] else off
            parsed, rest = stock(parser, given, namespace)
            self._taken |= {name for name, word in ours.items() if word not in rest}
            return parsed, rest

        argparse.ArgumentParser.parse_known_args = parse  # type: ignore[assignment,method-assign]

    def parsed(self) -> bool:
        """Whether the script has read its arguments, so that its flags are all defined."""
        return bool(self._options) or flags.FLAGS.is_parsed()

    def require_known(self) -> None:
        """A script with neither argparse nor absl flags is trusted to read `sys.argv` itself."""
        choices = self._options | user_flags.names()
        unknown = self._added.keys() - self._taken - self._options - {*flags.FLAGS}
        if unknown and choices:
            problem = unknown_name("flag", min(unknown), choices)
            raise UsageError(f"The grid does not fit the script. {problem}")
