"""One invocation of a command: its arguments, its flags and its help."""

import contextlib
import dataclasses
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from absl import flags

from monitrain.cli import startup, terminal
from monitrain.errors import UsageError, unknown_name
from monitrain.flags.files import expand
from monitrain.flags.parsing import FlagTexts, split

HELP = frozenset({"-h", "-help", "--help", "--helpshort", "--helpfull"})


class HelpShown(Exception):
    """The command has answered `--help`, and has nothing more to do."""


@dataclasses.dataclass(frozen=True)
class Script:
    """What `mt.main` was given."""

    build: Any
    load_data: Callable[..., Any] | None
    hooks: tuple[Any, ...]
    defaults: Mapping[str, Any]


class Invocation:
    """A command defines its flags in `flags`, then calls `parse` or `read_experiment`.

    Attributes:
        flags: The command's flags. The user's own are in absl's global `FLAGS`.
        given: The flags on the command line and in its flag files, once parsed.
        program: The words that start this program again.
        typed: The words after the command's name.
    """

    def __init__(
        self, program: list[str], name: str, summary: str, typed: list[str], script: Script | None
    ) -> None:
        self.name, self.script = name, script
        self.flags = flags.FlagValues()
        self.given: FlagTexts = {}
        self.wants_help = bool(HELP & {*typed})
        self.program, self._summary, self.typed = program, summary, typed
        self._peeked: dict[str, list[str] | None] = {}
        self._arguments = expand(argument for argument in typed if argument not in HELP)

    def peek(self, name: str, *, boolean: bool = False) -> str | None:
        """One flag's last text, read before the user's files have defined their flags."""
        parser = flags.BooleanParser() if boolean else flags.ArgumentParser()
        flag = flags.Flag(parser, None, name, None, "", boolean=boolean)
        texts, _ = split(self._arguments, {name: flag}, known_only=True)
        self._peeked[name] = texts.get(name)
        return texts[name][-1] if texts else None

    def parse(
        self, *, operand: str = "", sections: Mapping[str, Iterable[str]] | None = None
    ) -> list[str]:
        """Set every flag, or answer `--help`.

        Args:
            operand: What the help calls the arguments without a flag, which are returned.
            sections: The flags to show in the help, under their headings; by default all.
        """
        if self.wants_help:
            self._show_help(operand, sections or {"Flags": list(self.flags)})
            raise HelpShown
        self.given, operands = self._split()
        if operands and not operand:
            raise UsageError(f"Unexpected argument {operands[0]!r}. Flags look like --name=value.")
        for name in (name for name, texts in self._peeked.items() if texts != self.given.get(name)):
            raise UsageError(
                f"--{name} can be read in two ways. In a flag file, put one flag on each line, and "
                "comments on lines of their own."
            )
        self.assign(self.given)
        flags.FLAGS.mark_as_parsed()
        self.flags.mark_as_parsed()
        return operands

    def assign(self, texts: FlagTexts) -> None:
        """Set these flags, both the command's and the user's where they share a name."""
        known, own = self._known(), users_flags()
        for name, values in texts.items():
            targets = [known[name]]
            if name in own and own[name] is not targets[0] and name not in ("model", "data"):
                targets.append(own[name])
            for flag in targets:
                for text in values:
                    try:
                        flag.parse(text)
                    except flags.IllegalFlagValueError as error:
                        reason = str(error).removeprefix(f"flag --{flag.name}={text}: ")
                        raise UsageError(f"--{name}={text!r} is not valid: {reason}.") from None
                    flag.using_default_value = False

    def command(self, *extra: str) -> str:
        """This command as it was typed, with `extra` arguments, quoted for a shell."""
        return shlex.join([*self.program, self.name, *self.typed, *extra])

    def _known(self) -> dict[str, flags.Flag]:
        return {name: values[name] for values in (flags.FLAGS, self.flags) for name in values}

    def _split(self) -> tuple[FlagTexts, list[str]]:
        if "--nohelpfull" in self._arguments or "--nologtostderr" in self._arguments:
            _define_library_flags()
        try:
            return split(self._arguments, self._known())
        except flags.UnrecognizedFlagError as error:
            choices = {f"--{name}" for name in (*self.flags, *users_flags(), "flagfile")}
            problem = unknown_name("flag", f"--{error.flagname}", choices).rpartition(" Valid")[0]
            raise UsageError(f"{problem} Add --help to list the flags.") from None

    def _show_help(self, operand: str, sections: Mapping[str, Iterable[str]]) -> None:
        usage = " ".join(filter(None, [shlex.join(self.program), self.name, operand, "[FLAGS]"]))
        for heading, names in sections.items():  # absl lists flags by module, under its name.
            for name in names:
                self.flags.register_key_flag_for_module(heading, self.flags[name])
        parts = [text for heading in sections if (text := self.flags.module_help(heading))]
        lines = [f"Usage: {usage}", "", self._summary, *parts]
        terminal.say("\n".join([*lines, "", "--flagfile=FILE reads flags from a file."]))


def users_flags() -> dict[str, flags.Flag]:
    """The global absl flags, but for those that absl and TensorFlow define."""
    return {
        flag.name: flag
        for module, defined in flags.FLAGS.flags_by_module_dict().items()
        for flag in defined
        if module.partition(".")[0] not in ("absl", "tensorflow") and flag.name in flags.FLAGS
    }


def _define_library_flags() -> None:
    """A file from `FLAGS.append_flags_into_file` sets absl's and TensorFlow's own flags too."""
    from absl import app

    startup.load_tensorflow()
    with contextlib.suppress(flags.DuplicateFlagError):
        app.define_help_flags()
