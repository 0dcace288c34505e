"""`--flagfile`, for files as people write them. absl's reader takes only `--flag=value` lines."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from monitrain.errors import UsageError

_MAX_CHARACTERS = 1 << 20
_MAX_FILES = 200
_FLAGFILE = re.compile(r"--?flagfile(?:=(.*))?", re.S)
_NAME = re.compile(r"(-{0,2})([^\W\d][\w.-]*)(\s*[=:]\s*|\s+|$)")
_QUOTED = re.compile(r"""(["'])(.*?)\1(?=\s|$)""")
_NEXT = re.compile(r"(?:^|(?<=\s))(?:#|--[^\W\d]|\\$)")  # A comment, a flag or a shell's "\".


def expand(arguments: Iterable[str]) -> list[str]:
    """`arguments`, with each `--flagfile` replaced by the `--name=value` flags that it holds."""
    return list(_expand(arguments, (), []))


def _expand(arguments: Iterable[str], parents: tuple[Path, ...], read: list[Path]) -> Iterator[str]:
    rest = iter(arguments)
    for argument in rest:
        if not (match := _FLAGFILE.fullmatch(argument)):
            yield argument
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
    for number, line in enumerate(text.split("\n"), 1):
        try:
            yield from _flags_on(line.strip())
        except ValueError as error:
            raise UsageError(f"{refusal}: line {number}, {line[:80]!r}, {error}.") from None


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
