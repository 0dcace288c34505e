"""One run of a command: its arguments, its flags and its help."""

import dataclasses
import itertools
import re
import shlex
import shutil
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from absl import flags

from monitrain.cli import terminal
from monitrain.errors import UsageError, unknown_name
from monitrain.flags.files import expand
from monitrain.flags.values import as_text

HELP = frozenset({"-h", "-help", "--help", "--helpshort", "--helpfull"})
Texts = dict[str, list[str]]
"""What was typed for each flag, in order."""


class HelpShown(Exception):
    """The command has answered `--help`, and has nothing more to do."""


@dataclasses.dataclass(frozen=True)
class Script:
    """What `mt.main` was given."""

    build: Any
    load_data: Callable[..., Any] | None
    hooks: tuple[Any, ...]
    defaults: Mapping[str, Any]


class Call:
    """A command defines its flags in `flags`, then calls `parse` or `open_job`.

    Attributes:
        flags: The command's flags, apart from absl's global ones, which hold the user's own.
        bare: The text of each flag that may be given without a value.
        given: The flags on the command line and in its flag files, once parsed.
    """

    def __init__(
        self, program: list[str], name: str, summary: str, typed: list[str], script: Script | None
    ) -> None:
        self.name, self.script = name, script
        self.flags = flags.FlagValues()
        self.bare: dict[str, str] = {}
        self.given: Texts = {}
        self.wants_help = bool(HELP & {*typed})
        self._program, self._summary, self._typed = program, summary, typed
        self._arguments = expand(argument for argument in typed if argument not in HELP)

    def peek(self, name: str) -> str | None:
        """A flag's text, while the user's files have yet to define theirs."""
        found = None
        for argument, following in itertools.pairwise([*self._arguments, ""]):
            typed, has_value, text = argument.partition("=")
            if typed.startswith("-") and _standard(typed.lstrip("-")) == name:
                found = text if has_value else following
        return found

    def parse(
        self, *, operand: str = "", sections: Mapping[str, Iterable[str]] | None = None
    ) -> str | None:
        """Set every flag, or answer `--help`.

        Args:
            operand: The name of the one argument without a flag, which is returned, if any.
            sections: The flags to show in the help, under their headings; by default all.
        """
        if self.wants_help:
            self._help(operand, sections or {"Flags": list(self.flags)})
            raise HelpShown
        self.given, operands = self._split()
        if extra := operands[bool(operand) :]:
            raise UsageError(f"Unexpected argument {extra[0]!r}. Flags look like --name=value.")
        self.assign(self.given)
        flags.FLAGS.mark_as_parsed()
        self.flags.mark_as_parsed()
        return operands[0] if operands else None

    def assign(self, texts: Texts) -> None:
        """Set these flags, both the command's and the user's where they share a name."""
        own = users_flags()
        for name, values in texts.items():
            targets = [self._known[name]]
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
        return shlex.join([*self._program, self.name, *self._typed, *extra])

    @property
    def _known(self) -> dict[str, flags.Flag]:
        return {name: values[name] for values in (flags.FLAGS, self.flags) for name in values}

    def _split(self) -> tuple[Texts, list[str]]:
        given: Texts = {}
        operands, known = [], self._known
        rest = self._arguments[::-1]
        while rest:
            argument = rest.pop()
            if not argument.startswith("-"):
                operands.append(argument)
                continue
            typed, has_value, text = argument.lstrip("-").partition("=")
            name = typed if typed in known else _standard(typed)
            negated = known.get(name[2:].lstrip("_")) if name.startswith("no") else None
            if (flag := known.get(name)) is not None:
                if not has_value and flag.boolean:
                    text = rest.pop() if rest and rest[-1].lower() in ("true", "false") else "true"
                elif not has_value and rest and not rest[-1].startswith("--"):
                    text = rest.pop()
                elif not has_value and not (text := self.bare.get(name, "")):
                    raise UsageError(f"--{name} needs a value, as in --{name}=VALUE.")
                given.setdefault(flag.name, []).append(text)
            elif negated is not None and negated.boolean and not has_value:
                given.setdefault(negated.name, []).append("false")
            else:
                choices = {f"--{valid}" for valid in (*self.flags, *users_flags(), "flagfile")}
                problem = unknown_name("flag", f"--{typed}", choices).rpartition(" Valid")[0]
                raise UsageError(f"{problem} Add --help to list the flags.")
        return given, operands

    def _help(self, operand: str, sections: Mapping[str, Iterable[str]]) -> None:
        usage = " ".join(filter(None, [shlex.join(self._program), self.name, operand, "[FLAGS]"]))
        lines = [f"Usage: {usage}", "", self._summary]
        for heading, names in sections.items():
            if described := [line for name in names for line in _described(self.flags[name])]:
                lines += ["", f"{heading}:", *described]
        terminal.say("\n".join([*lines, "", "--flagfile=FILE reads flags from a file."]))


def users_flags() -> dict[str, flags.Flag]:
    """The global absl flags, but for those that absl and TensorFlow define."""
    return {
        flag.name: flag
        for module, defined in flags.FLAGS.flags_by_module_dict().items()
        for flag in defined
        if module.partition(".")[0] not in ("absl", "tensorflow") and flag.name in flags.FLAGS
    }


def _standard(name: str) -> str:
    return name.replace("-", "_").lower()


def _described(flag: flags.Flag) -> Sequence[str]:
    kind = flag.parser.flag_type()
    kind = {"string": "TEXT", "int": "INTEGER", "float": "NUMBER"}.get(kind, kind)
    form = f"--[no]{flag.name}" if flag.boolean else f"--{flag.name}={kind}"
    default = "" if flag.default in (None, [], "") else f" (default: {as_text(flag.default)})"
    text = re.sub(r"\.?;\s+repeat this option.*", ". Repeatable.", flag.help)
    width = min(max(shutil.get_terminal_size((100, 0)).columns, 60), 120)
    lines = [" " * 36 + line for line in textwrap.wrap(text + default, width - 36)]
    return [f"  {form}", *lines] if len(form) > 32 else [f"  {form:34}{lines[0][36:]}", *lines[1:]]
