"""`--flagfile`, for files as absl writes them and as people do.

To absl, all that follows `--name=` is the value. People add comments and quotes, and put several
flags on a line. Where the two readings differ, the flag's type and the rest of the file decide.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from absl import flags

from monitrain.errors import UsageError

logger = logging.getLogger("monitrain")

_MAX_CHARACTERS = 1 << 20
_MAX_FILES = 200
_FLAGFILE = re.compile(r"--?flagfile(?:=(.*))?", re.S)
_NAME = re.compile(r"(-{0,2})([^\W\d][\w.-]*)(\s*[=:]\s*|\s+|$)")
_QUOTED = re.compile(r"""(["'])(.*?)\1(?=\s|$)""")
_NEXT = re.compile(r"(?:^|(?<=\s))(?:#|--[^\W\d]|\\$)")  # A comment, a flag or a shell's "\".
_ABSL_LINE = re.compile(r"--([^\W\d][\w.-]*)(=.*)?")
_NUMBER_OR_TRUTH = re.compile(r"[-+.,\d]+(e[-+]?\d+)?|true|false", re.I)
_TEXT_TYPES = ("string", "TEXT", "PATH", "PATTERN", "VALUE")


class _TwoReadings(str):
    """A line as absl reads it, which a person may have meant otherwise.

    Attributes:
        by_hand: The flags that a person would mean.
        place: The file and the line, for messages.
        beside_comments: Whether the file has comment lines, which absl reads but never writes.
    """

    by_hand: list[str]
    place: str
    beside_comments: bool


def expand(arguments: Iterable[str]) -> list[str]:
    """`arguments`, with each `--flagfile` replaced by the `--name=value` flags that it holds."""
    return list(_expand(arguments, (), []))


def resolve(
    arguments: Sequence[str], known: Mapping[str, flags.Flag], *, quiet: bool = False
) -> list[str]:
    """Choose the reading of each line from `expand` that has two, now that flags are known."""
    lines = [argument for argument in arguments if isinstance(argument, _TwoReadings)]
    if not all(_takes_text(line, known) for line in lines):  # So absl could not read these lines.
        return [flag for argument in arguments for flag in getattr(argument, "by_hand", [argument])]
    for line in () if quiet else lines:
        problem = (
            f"{line.place} has quotes, a # or a second flag, which absl takes as part of the value."
        )
        fix = f'{line[2:].partition("=")[0]} = "the value"'
        if line.beside_comments:
            raise UsageError(f"{problem} To leave no doubt, write: {fix}")
        logger.warning("%s So does monitrain. If that is not meant, write: %s", problem, fix)
    return list(map(str, arguments))


def _takes_text(line: _TwoReadings, known: Mapping[str, flags.Flag]) -> bool:
    name, _, value = line.by_hand[0][2:].partition("=")
    if name not in known:  # It may be defined later.
        return not _NUMBER_OR_TRUTH.fullmatch(value)
    return any(kind in known[name].parser.flag_type() for kind in _TEXT_TYPES)


def _expand(arguments: Iterable[str], parents: tuple[Path, ...], read: list[Path]) -> Iterator[str]:
    rest = iter(arguments)
    for argument in rest:
        if not (match := _FLAGFILE.fullmatch(argument)):
            yield argument
            continue
        if isinstance(argument, _TwoReadings) and not Path(match[1]).expanduser().exists():
            yield from _expand(argument.by_hand, parents, read)
            continue
        if not (name := match[1] or next(rest, "")):
            raise UsageError("--flagfile needs the name of a file.")
        path = Path(name).expanduser()
        if parents and not path.exists():  # absl looks only in the working directory.
            path = parents[-1].parent / path
        if path.resolve() in [parent.resolve() for parent in parents]:
            chain = " -> ".join(map(str, (*parents, path)))
            raise UsageError(f"The flag file {str(path)!r} includes itself: {chain}.")
        read.append(path)
        if len(read) > _MAX_FILES:
            raise UsageError(f"Flag files include more than {_MAX_FILES} others, at {str(path)!r}.")
        yield from _expand(_flags_in(path), (*parents, path), read)


def _flags_in(path: Path) -> Iterator[str]:
    refusal = f"Cannot read the flag file {str(path)!r}"
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"{refusal}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{refusal}: it is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > _MAX_CHARACTERS:
        raise UsageError(f"{refusal}: it is longer than {_MAX_CHARACTERS:,} characters.")
    lines = [line.strip() for line in text.split("\n")]
    comments = [line.startswith(("#", "//")) for line in lines]
    absl_reads_it = all(
        is_comment or not line or _ABSL_LINE.fullmatch(line)
        for line, is_comment in zip(lines, comments, strict=True)
    )
    for number, line in enumerate(lines, 1):
        is_absl_flag = absl_reads_it and line.startswith("--")
        try:
            by_hand = list(_flags_on(line))
        except ValueError as error:
            if not is_absl_flag:
                raise UsageError(f"{refusal}: line {number}, {line[:80]!r}, {error}.") from None
            by_hand = [line]
        if not is_absl_flag or by_hand == [line]:
            yield from by_hand
            continue
        both = _TwoReadings(line)
        both.by_hand, both.beside_comments = by_hand, any(comments)
        both.place = f"Line {number} of the flag file {str(path)!r}, {line[:80]!r},"
        yield both


def _flags_on(line: str) -> Iterator[str]:
    at = 0
    while at < len(line) and not line.startswith(("#", "//", ";", "\\"), at):
        if not (name := _NAME.match(line, at)):
            raise ValueError("is not of the form --name=value")
        if quoted := _QUOTED.match(line, name.end()):
            value, at = quoted[2], quoted.end()
        else:
            following = _NEXT.search(line, name.end())
            at = following.start() if following else len(line)
            value = line[name.end() : at].strip()
            if value.startswith(("'", '"', "\u201c", "\u2018")):
                raise ValueError("needs a matching pair of plain quotes around its value")
        yield f"--{name[2]}={value}" if value or quoted or name[3].strip() else f"--{name[2]}"
        while line[at : at + 1].isspace():
            at += 1
