"""Progress on standard error: bars that redraw on a terminal, and plain lines anywhere else."""

import collections
import datetime
import importlib.util
import sys
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

REDRAW_SECS = 0.25
_RATE_SAMPLES = 40


class LiveDisplay:
    """Lines that stay, above a picture that is redrawn in place and leaves no trace.

    Attributes:
        animated: Whether `draw` shows anything. If not, `say` the progress now and then.
    """

    def __init__(self, *, shown: bool = True) -> None:
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, quiet=not shown
        )
        widgets = self._console.is_jupyter and importlib.util.find_spec("ipywidgets")
        self.animated = shown and (self._console.is_interactive or bool(widgets))
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )

    @property
    def width(self) -> int:
        return self._console.width

    def say(self, line: RenderableType) -> None:
        is_text = isinstance(line, str)
        self._console.print(Text(line) if isinstance(line, str) else line, soft_wrap=is_text)

    def draw(self, picture: RenderableType) -> None:
        if self.animated:
            self._live.start()
            self._live.update(picture, refresh=True)

    def close(self) -> None:
        """Remove the picture."""
        if self._live.is_started:
            self._live.stop()


class StepProgress:
    """How far a run has come and how fast it goes, as a line or as a bar.

    Args:
        step: Where it starts.
        final: Where it will stop, if that is known.
    """

    def __init__(self, step: int, final: int | None) -> None:
        self._final = final
        self._samples = collections.deque([(step, time.monotonic())], _RATE_SAMPLES)

    def line(self, step: int, details: str, *, stopped: bool = False) -> str:
        parts = [self._position(step), details, *self._pace(step, stopped)]
        return "  ".join(filter(None, parts))

    def bar(self, step: int, details: str, width: int) -> Group:
        position, pace = self._position(step), self._pace(step, stopped=False)
        if len("  ".join([position, *pace])) + 6 > width:
            pace = pace[-1:]  # The time left matters more than the rate.
        row = Table.grid(padding=(0, 2), expand=True)
        for ratio in (None, 1, None):
            row.add_column(ratio=ratio, no_wrap=True)
        row.add_row(Text(position), ProgressBar(self._final, step), Text("  ".join(pace)))
        return Group(row, Text(details, no_wrap=True, overflow="ellipsis"))

    def _position(self, step: int) -> str:
        return f"step {step:,}" + ("" if self._final is None else f"/{self._final:,}")

    def _pace(self, step: int, stopped: bool) -> list[str]:
        """The recent rate and the time left, as far as they are known."""
        first, then = self._samples[0]
        self._samples.append((step, now := time.monotonic()))
        if step <= first:
            return []
        rate = (step - first) / (now - then)
        pace = [f"{rate:,.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s"]
        if self._final is not None and step < self._final and not stopped:
            pace.append(f"{datetime.timedelta(seconds=round((self._final - step) / rate))} left")
        return pace
