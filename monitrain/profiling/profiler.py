"""`Profiler`: times the steps of any monitrain session or Trainer, and traces a few of them."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

from tensorflow.compat import v1

from monitrain.compiler.runner import Runner
from monitrain.compiler.serial import SerialRunner
from monitrain.feeds import FeedChecker, Prepared
from monitrain.graph import Signature, op_of, written_variables
from monitrain.profiling import clock as activity
from monitrain.profiling.clock import Clock
from monitrain.profiling.ops import OpTime, read_trace
from monitrain.profiling.summary import StepKind, Summary, summarise
from monitrain.runtime.driver import HookDriver
from monitrain.runtime.entry import HookEntry
from monitrain.runtime.stepper import Stepper
from monitrain.trainer.input import TrainingInput

_FIRST_TRACED, _MAX_TRACES = 2, 10  # Steps 2, 4, 8... of each kind are traced, as that is slower.
_MIN_STEPS = 3
_IN_BLOCKS = "in blocks"  # The kind of the steps that no hook sees.


class Profiler:
    """Use it as a context manager. A step is a run that changes a trainable variable.

    Args:
        seconds: How long to measure, not counting each kind of run's first time.
        when_done: Called once, after the step that completes the measurement.
        stops_training: Whether to end the run then.
    """

    def __init__(
        self, seconds: float, when_done: Callable[[], None] | None = None, *, stops_training: bool
    ) -> None:
        self._seconds, self._when_done, self._stops_training = seconds, when_done, stops_training
        self._clock = Clock()
        self._thread: int | None = None  # That of the first step, which starts the clock.
        self._done = self._block_is_traced = self._after_first_time = False
        self._kinds: dict[Hashable, StepKind] = {}
        self._seen: set[Hashable] = set()
        self._traced: list[Any] | None = None  # The metadata of the step that is being traced.
        self._trains = functools.lru_cache(maxsize=1024)(_trains)
        self._last_step = time.monotonic()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for owner, name, wrapper in [
            (Stepper, "run", self._run),
            (Stepper, "run_alone", self._run),
            (Stepper, "run_block", self._run_block),
            (Runner, "run", self._run_traced),
            (SerialRunner, "run", self._run_traced),
            (HookEntry, "begin", self._time_hook),
            (HookDriver, "unwatched_steps", self._unwatched_steps),
            (HookDriver, "after_run", self._after_hooks),
            (HookDriver, "end", self._timer(activity.NOT_COUNTED)),
            (HookDriver, "on_exception", self._timer(activity.NOT_COUNTED)),
            (HookDriver, "run_deferred", self._timer(activity.HOOKS, "saving and writing")),
            (FeedChecker, "prepare", self._timer(activity.FEEDING)),
            (TrainingInput, "next_feeds", self._timer(activity.DATA)),
            (TrainingInput, "fill", self._timer(activity.DATA)),
            (TrainingInput, "advance", self._timer(activity.DATA)),
        ]:
            usual = getattr(owner, name)
            self._undo.callback(setattr, owner, name, usual)
            setattr(owner, name, _method(wrapper, usual))
        return self

    def __exit__(self, *error: Any) -> None:
        self._done = True
        self._undo.close()

    @property
    def idle_seconds(self) -> float:
        """How long ago the last step ended; 0 during a step, however slow."""
        return time.monotonic() - self._last_step if self._clock.is_idle else 0.0

    def summary(self) -> Summary | None:
        """What has been measured so far; None if too few steps have run. Any thread may ask."""
        return summarise(self._clock, list(self._kinds.values()))

    @property
    def _is_measuring(self) -> bool:
        """False inside another activity, so that a hook is charged for its own runs."""
        return not self._done and self._thread == threading.get_ident() and self._clock.is_idle

    def _timer(self, name: str, detail: str = "") -> Callable[..., Any]:
        def timed(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not self._is_measuring:
                return usual(*args, **kwargs)
            with self._clock.doing(name, detail):
                return usual(*args, **kwargs)

        return timed

    def _time_hook(self, usual: Callable[..., None], entry: HookEntry, *args: Any) -> None:
        usual(entry, *args)
        for name in ("before_run", "after_run"):
            timed = functools.partial(
                self._timer(activity.HOOKS, entry.label), getattr(entry, name)
            )
            setattr(entry, name, timed)

    def _run(
        self,
        usual: Callable[..., Any],
        stepper: Stepper,
        prepared: Any,
        options: Any = None,
        metadata: Any = None,
        **kwargs: Any,
    ) -> Any:
        run = functools.partial(usual, stepper, prepared, metadata=metadata, **kwargs)
        runs = [prepared] if isinstance(prepared, Prepared) else prepared
        signatures = [each.signature for each in runs]
        is_step = not self._done and any(map(self._trains, signatures))
        if is_step and self._thread is None:
            self._thread, self._clock = threading.get_ident(), Clock()
        if not self._is_measuring:
            return run(options)
        key = tuple(tuple(map(id, signature.fetches)) for signature in signatures)
        if self._block_is_traced and is_step:
            self._block_is_traced = False
            return self._trace(run, options, self._kinds[_IN_BLOCKS], signatures)
        if not is_step or key not in self._seen:
            with self._clock.doing(*self._first_time(key) or [activity.OTHER_RUNS]):
                results = run(options)
            self._clock.keep()
            return results
        kind = self._kinds.setdefault(key, StepKind())
        if _wants_trace(kind) and metadata is None:
            return self._trace(run, options, kind, signatures)
        return self._time(functools.partial(run, options), kind, 1)

    def _run_block(self, usual: Callable[..., None], stepper: Stepper, steps: int) -> None:
        run, blocks = functools.partial(usual, stepper, steps), stepper.blocks
        assert blocks
        if not self._is_measuring:
            run()
        elif first_time := self._first_time(id(blocks.at(self._state.step))):  # It may compile.
            with self._clock.doing(*first_time):
                run()
        else:
            self._time(run, self._kinds.setdefault(_IN_BLOCKS, StepKind()), steps)

    def _first_time(self, key: Hashable) -> tuple[str, str] | None:
        self._after_first_time = False
        if key in self._seen:
            return None
        self._seen.add(key)
        self._clock.discard()  # Its feeds were checked for the first time too.
        self._after_first_time = True
        return activity.NOT_COUNTED, "first run"

    def _time(self, run: Callable[[], Any], kind: StepKind, steps: int) -> Any:
        start = time.perf_counter()
        with self._clock.doing(activity.OPS):
            results = run()
        kind.seconds += time.perf_counter() - start
        kind.count, kind.timed = kind.count + steps, kind.timed + steps
        self._note_step()
        self._finish_if_enough()
        return results

    def _trace(
        self, run: Callable[..., Any], options: Any, kind: StepKind, signatures: Sequence[Signature]
    ) -> Any:
        tracing = v1.RunOptions()
        tracing.MergeFrom(options or v1.RunOptions())
        tracing.trace_level = v1.RunOptions.SOFTWARE_TRACE
        graph = op_of(signatures[0].fetches[0]).graph
        with self._clock.doing(activity.NOT_COUNTED, "traced step"):
            traced = self._traced = []
            try:
                results = run(tracing)
            finally:
                self._traced = None
            ops: list[OpTime] = [op for each in traced for op in read_trace(each, graph)]
        kind.traces.append(ops)
        kind.count += 1
        self._note_step()
        return results

    def _run_traced(
        self,
        usual: Callable[..., Any],
        runner: Runner | SerialRunner,
        signature: Signature,
        values: Any,
        options: Any = None,
        run_metadata: Any = None,
    ) -> Any:
        """Collect the trace here, since a step may be several runs."""
        if self._traced is not None and options and self._thread == threading.get_ident():
            run_metadata = v1.RunMetadata() if run_metadata is None else run_metadata
            if not any(each is run_metadata for each in self._traced):  # Runners call one another.
                self._traced.append(run_metadata)
        return usual(runner, signature, values, options, run_metadata)

    def _unwatched_steps(self, usual: Callable[..., float], driver: HookDriver) -> float:
        """A block cannot be traced, so now and then one of its steps is run alone."""
        self._state, steps = driver.runtime.state, usual(driver)
        if self._done:
            return 0 if self._stops_training else steps
        self._block_is_traced = bool(steps) and _wants_trace(self._kinds.get(_IN_BLOCKS))
        return 0 if self._block_is_traced else steps

    def _after_hooks(self, usual: Callable[..., None], driver: HookDriver, *args: Any) -> None:
        usual(driver, *args)
        if (
            self._is_measuring and self._after_first_time
        ):  # A first run's hooks are left out with it.
            self._clock.discard()
        elif self._is_measuring:
            self._clock.keep()
        if self._done and self._stops_training:
            driver.runtime.state.request_stop("profiled")

    def _note_step(self) -> None:
        self._clock.keep()
        self._last_step, self._after_first_time = time.monotonic(), False

    def _finish_if_enough(self) -> None:
        seconds, kinds = self._clock.seconds, self._kinds.values()
        counted = sum(spent for (name, _), spent in seconds.items() if name != activity.NOT_COUNTED)
        if counted < self._seconds or not any(kind.traces for kind in kinds):
            return
        if sum(kind.count for kind in kinds) >= _MIN_STEPS:
            self._done = True
            if self._when_done:
                self._when_done()


def _method(wrapper: Any, usual: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: wrapper(usual, *args, **kwargs)


def _trains(signature: Signature) -> bool:
    """Whether the run updates a trainable variable. Initialising or restoring one is no step."""
    if any(op.type.startswith("Restore") for op in signature.ops):
        return False
    written = written_variables(signature.ops)
    return any(v.trainable and v.initializer not in signature.ops for v in written)


def _wants_trace(kind: StepKind | None) -> bool:
    if kind is None or not kind.timed or len(kind.traces) >= _MAX_TRACES:
        return False
    return kind.count + 1 >= _FIRST_TRACED * 2 ** len(kind.traces)
