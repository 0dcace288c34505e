"""Terminal output in which names, paths and messages stay plain text."""

import contextlib
import logging
import select
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TextIO

from monitrain.records import to_json
from monitrain.report.text import plain


def say(text: object, stream: TextIO | None = None) -> None:
    """Print lines of plain text at once, by default to standard output."""
    stream = stream or sys.stdout
    lines = "\n".join(map(plain, str(text).split("\n")))
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(lines.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say_json(value: Any) -> None:
    """Print strict JSON, in which NaN and infinity are null."""
    say(to_json(value))


def say_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[str] = (),
    stream: TextIO | None = None,
) -> None:
    """Print aligned columns, never cut or wrapped. `right` names those that hold numbers."""
    from rich.cells import cell_len

    cells = [[plain(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        parts = zip(headings, row, gaps, strict=True)
        say(
            "  ".join(gap + c if name in right else c + gap for name, c, gap in parts).rstrip(),
            stream,
        )


def reader_left() -> bool:
    """Whether standard output is a pipe that nobody reads any more, as after `| head`."""
    if not hasattr(select, "poll"):
        return False
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return bool(poll.poll(0))


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar swaps sys.stderr for one that prints above it.
        say(f"{record.levelname.title()}: {self.format(record)}", sys.stderr)


@contextlib.contextmanager
def notices() -> Iterator[None]:
    """Show monitrain's warnings, once each, whatever handlers the root logger has."""
    logger, handler = logging.getLogger("monitrain"), _Notices()
    propagate, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate
