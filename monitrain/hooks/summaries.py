"""What TensorBoard gets."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.events import SummaryWriter
from monitrain._tf.hooks import cached_writers
from monitrain.errors import CheckpointError
from monitrain.hooks.base import BuiltinHook
from monitrain.media import Media
from monitrain.runtime.shared import Runtime
from monitrain.schedule import NEVER

_LARGEST_CONSTANT_SHOWN = 1024  # Bytes. The graph view needs a constant's shape, not its value.


def open_writer(runtime: Runtime, directory: str) -> v1.summary.FileWriter:
    """The directory's writer, which stock hooks share. It is closed with the session."""
    cache = cached_writers()
    if directory not in cache:
        cache[directory] = SummaryWriter(directory)
        runtime.resources.callback(close_writer, directory)
    if cache[directory] not in runtime.writers:
        SummaryWriter.convert(cache[directory])
        runtime.writers.append(cache[directory])
        runtime.resources.callback(runtime.writers.remove, cache[directory])
    return cache[directory]


@contextlib.contextmanager
def closing_new_writers(runtime: Runtime) -> Iterator[None]:
    """Close, with the session, the writers opened inside. Stock hooks never close theirs."""
    known = set(cached_writers())
    try:
        yield
    finally:
        for directory in cached_writers().keys() - known:
            runtime.resources.callback(close_writer, directory)
            SummaryWriter.convert(cached_writers()[directory])


def close_writer(directory: str) -> None:
    if (writer := cached_writers().pop(directory, None)) is not None:
        # The checkpoints are saved by now, and a full disk must not hide how the run ended.
        with contextlib.suppress(CheckpointError, RuntimeError, tf.errors.OpError):
            writer.close()


def write_graph(writer: v1.summary.FileWriter, graph: tf.Graph) -> None:
    graph_def = graph.as_graph_def(add_shapes=True)
    for node in graph_def.node:
        if node.op == "Const" and node.attr["value"].ByteSize() > _LARGEST_CONSTANT_SHOWN:
            for values in ("tensor_content", "string_val"):
                node.attr["value"].tensor.ClearField(values)
    writer.add_event(v1.Event(graph_def=graph_def.SerializeToString(), wall_time=time.time()))


def mark_start(writer: v1.summary.FileWriter, step: int) -> None:
    """Have TensorBoard drop what an earlier run wrote for the steps after `step`."""
    writer.add_session_log(v1.SessionLog(status=v1.SessionLog.START), step + 1)


def write_scalars(writer: v1.summary.FileWriter, step: int, values: Mapping[str, float]) -> None:
    scalars = [v1.Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
    writer.add_summary(v1.Summary(value=scalars), step)


class SummarySaverHook(BuiltinHook):
    """The session's summaries, on the steps that stock picks: the first run, then each interval."""

    state_key = "SummarySaverHook"

    def __init__(
        self, directory: str, scaffold: v1.train.Scaffold, steps: int | None, secs: float | None
    ) -> None:
        self._directory, self._scaffold = directory, scaffold
        self._timer = v1.train.SecondOrStepTimer(every_secs=secs, every_steps=steps)

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        self._writer = open_writer(self.runtime, self._directory)
        self._timer.reset()
        self._resumed_at = self.run.step or None  # That step is on the curves already.

    def before_run(self, run_context: Any) -> Any:
        summaries = self._scaffold.summary_op
        if summaries is not None and self._timer.should_trigger_for_step(self.run.step + 1):
            return v1.train.SessionRunArgs(summaries if type(summaries) is list else [summaries])
        return None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if run_values.results is not None:
            self._timer.update_last_triggered_step(self.run.step)
            for summary in run_values.results if self.run.step != self._resumed_at else ():
                self._writer.add_summary(summary, self.run.step)


class BoardHook(BuiltinHook):
    """Writes the graph, the step rate and the metrics log.

    Args:
        directory: Where the events go.
        curves: Directories for the metrics of certain prefixes. Those lose the prefix, so that
            training and evaluation share a chart.
        every_steps: How often to write the step rate.
    """

    state_key = "BoardHook"

    def __init__(self, directory: str, curves: Mapping[str, str], every_steps: int | None) -> None:
        super().__init__(every_steps=every_steps or NEVER)
        self._directory, self._curves = directory, curves

    def begin(self) -> None:
        self._early: list[Any] | None = []  # Logged before the directory was known to be ours.
        self.runtime.metrics.subscribe(self._write_scalars)
        self.runtime.metrics.media_sink = self._write

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        self._writers = {k: open_writer(self.runtime, path) for k, path in self._curves.items()}
        self._writer = open_writer(self.runtime, self._directory)
        for writer in {self._writer, *self._writers.values()}:
            mark_start(writer, self.run.step)
        write_graph(self._writer, session.graph)
        early, self._early = self._early, None
        for entry in early or ():
            self._write(*entry)
        self._since = (self.run.step, time.monotonic())

    def after_run(self, run_context: Any, run_values: Any) -> None:
        (step, then), self._since = self._since, (self.run.step, time.monotonic())
        rate = (self.run.step - step) / max(self._since[1] - then, 1e-9)
        write_scalars(self._writer, self.run.step, {"global_step/sec": rate})
        if self.runtime.user_loop:
            v1.logging.info("global_step/sec: %g", rate)

    def _write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._write(step, name, value)

    def _write(self, step: int, name: str, value: float | Media) -> None:
        if self._early is not None:
            self._early.append((step, name, value))
            return
        prefix, _, rest = name.partition("/")
        own = self._writers.get(prefix) if rest else None
        writer, tag = (own, rest) if own else (self._writer, name)
        if isinstance(value, float):
            write_scalars(writer, step, {tag: value})
        else:
            writer.add_summary(value.summary(tag).SerializeToString(), step)
