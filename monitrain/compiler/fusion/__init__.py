"""Fuses a run that keeps coming back with the same shapes, once compiling it costs little.

The run is copied for those shapes, with its loops unrolled where the shapes fix their length. A
recurrent cell's products are joined over time, and the cheap ops between products become XLA calls.
Each core takes its own shard of the batch.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import tensorflow as tf

from monitrain._tf.compiler import Endpoints, PreparedRun
from monitrain._tf.threads import SideSession
from monitrain.compiler import costs, passes
from monitrain.compiler.core import Core
from monitrain.compiler.fusion import payoff
from monitrain.compiler.fusion.branches import Flags
from monitrain.compiler.fusion.calls import Functions, compile_now
from monitrain.compiler.fusion.rewrite import fused_draft
from monitrain.compiler.fusion.shards.cores import free_cores
from monitrain.compiler.fusion.shards.staged import Staged
from monitrain.compiler.fusion.shards.stages import Stage
from monitrain.compiler.fusion.units import in_loops, in_units
from monitrain.compiler.step import Shapes
from monitrain.graph import Fetch, Signature, callees, upstream

FUSED = "fused element-wise ops"
JOINED = "recurrent products joined over time"
SHARDED = "batch divided among the cores"

_MOST_FUSED = 32  # Sets of shapes, for one run. The session keeps the ops of each.
_MOST_SHAPES = 4096  # Whose runs are counted.

# What a fused form is made for: the shape of each feed, or the value of a flag such as `training`.
Fed = tuple[tuple[int, ...] | bool, ...]


@dataclasses.dataclass(frozen=True)
class _Training:
    fetches: Collection[Fetch]
    shapes: Shapes
    steps_done: Callable[[], int]


@dataclasses.dataclass
class _History:
    """What a session has run. Runs that differ only in what hooks fetch count as one."""

    counts: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)
    functions: Functions = dataclasses.field(default_factory=dict)
    compiled: set[tuple[bool, str]] = dataclasses.field(default_factory=set)
    training: _Training | None = None
    side_session: SideSession | None = None


def _history(session: tf.compat.v1.Session) -> _History:
    return vars(session).setdefault("_monitrain_history", _History())


def follow_global_step(
    session: tf.compat.v1.Session,
    fetches: Collection[Fetch],
    shapes: Shapes,
    step: tf.Tensor,
    origin: int,
) -> None:
    """Fuse training by the global step, not by a count of runs, so that a resume is exact.

    Call it before the first step.

    Args:
        fetches: Those of the training step.
        shapes: The usual shapes of its feeds. Steps with other shapes are not fused.
        step: Reads the global step.
        origin: The step at which training first began.
    """
    read = functools.cache(lambda: PreparedRun(session, Endpoints.of([], [step]), inline=True))
    resolved = set(map(session.graph.as_graph_element, fetches))
    _history(session).training = _Training(resolved, shapes, lambda: read().run([])[0] - origin)


def names(
    runs: Sequence[Signature], shapes: Shapes, config: tf.compat.v1.ConfigProto
) -> tuple[str, ...]:
    """What fusing does to any of `runs` in a long job."""
    cores = (Core.of(run) for run in runs if run.fetches)
    found = list(filter(None, (_estimate(core, shapes, config) for core in cores)))
    applies = {
        SHARDED: any(estimate.shards > 1 for estimate in found),
        JOINED: any(estimate.is_recurrent for estimate in found),
        FUSED: bool(found),
    }
    return tuple(name for name in applies if applies[name])


def _estimate(
    core: Core, shapes: Shapes, config: tf.compat.v1.ConfigProto
) -> payoff.Estimate | None:
    return payoff.estimate(core.run, shapes, free_cores(config)) if _suits(core, config) else None


def _suits(core: Core, config: tf.compat.v1.ConfigProto) -> bool:
    devices = map(tf.DeviceSpec.from_string, {op.device for op in core.run.ops})
    fixed = passes.tied_to_random_ops(core.run) | in_loops(in_units(core.run.ops))
    return (
        not costs.has_accelerator(config)
        and not any(d.device_index or d.job not in (None, "localhost") for d in devices)
        and fixed.isdisjoint(core.updates)
    )


class Fusion:
    """Says from when one run of a session is fused, and builds that form of it."""

    def __init__(
        self, session: tf.compat.v1.Session, run: Signature, config: tf.compat.v1.ConfigProto
    ) -> None:
        self._history, self._run, self._config = _history(session), run, config
        self._session = session
        self._flag_feeds = [i for i, feed in enumerate(run.feeds) if feed.dtype == tf.bool]
        self._confirmed: set[Fed] = set()
        self._estimates: dict[Fed, payoff.Estimate | None] = {}

    def describe(self, values: Sequence[Any], shapes: tuple[tuple[int, ...], ...]) -> Fed:
        """What a run is fed, given its values and their shapes."""
        if not self._flag_feeds:
            return shapes
        flags = {place: bool(values[place]) for place in self._flag_feeds if not shapes[place]}
        return tuple(flags.get(place, shape) for place, shape in enumerate(shapes))

    def is_due(self, fed: Fed) -> bool:
        """Count a run that is fed so, and say whether it is to be fused."""
        if self._estimates.get(fed, True) is None:
            return False
        done = self._runs_done(fed)
        if not payoff.is_worth_a_look(self._core.run, done):
            return False
        if fed not in self._estimates:
            self._estimates[fed] = _estimate(self._core, self._shapes(fed), self._config)
        found = self._estimates[fed]
        if found and done >= found.delay and fed not in self._confirmed:
            has_room = len(self._confirmed) < _MOST_FUSED
            given = self._shapes(fed), self._flags(fed)
            found = payoff.confirmed(self._core.run, *given, found) if has_room else None
            self._estimates[fed] = found
            self._confirmed.add(fed)
        return found is not None and done >= found.delay

    def install(self, fed: Fed, work: passes.Work) -> Staged | None:
        """Give the session the fused form of the run, with `work` done too, and compile it."""
        history, given = self._history, (self._shapes(fed), self._flags(fed))
        estimate = self._estimates[fed]
        assert estimate, "only a run that is due is installed"
        fused = fused_draft(self._run, self._core, *given, work, history.functions, estimate)
        if fused is None:
            return None
        draft, stages = fused
        for stage in stages:
            if stage.in_shards and history.side_session is None:
                history.side_session = SideSession(self._session, estimate.shards)
            self._compile(stage)
        return Staged(draft, stages, self._session, history.side_session)

    def _compile(self, stage: Stage) -> None:
        history = self._history
        called = {name for op in upstream(stage.fetches) for name in callees(op.node_def)}
        new = {(stage.in_shards, name) for name in called} - history.compiled
        functions = history.functions.values()
        if due := [f for f in functions if (stage.in_shards, tf.compat.as_str(f.name)) in new]:
            compile_now(history.side_session if stage.in_shards else self._session, due)
        history.compiled |= new

    def _runs_done(self, fed: Fed) -> int:
        training, counts = self._history.training, self._history.counts
        if self._session.sess_str:
            return 0
        if training and self._trains:
            usual = (training.shapes.get(t, ()) == shape for t, shape in self._shapes(fed).items())
            return training.steps_done() if all(usual) else 0
        key = (self._key, tuple(fed[place] for place in self._core_feeds))
        if key not in counts and len(counts) >= _MOST_SHAPES:
            return 0
        counts[key] += 1
        return counts[key] - 1

    def _shapes(self, fed: Fed) -> Shapes:
        given = {self._run.feeds[place]: fed[place] for place in self._core_feeds}
        return {feed: () if isinstance(kind, bool) else kind for feed, kind in given.items()}

    def _flags(self, fed: Fed) -> Flags:
        given = {self._run.feeds[place]: fed[place] for place in self._core_feeds}
        return {feed: kind for feed, kind in given.items() if isinstance(kind, bool)}

    @functools.cached_property
    def _trains(self) -> bool:
        training = self._history.training
        return training is not None and any(f in training.fetches for f in self._run.fetches)

    @functools.cached_property
    def _core(self) -> Core:
        training = self._history.training
        return Core.of(self._run, training.fetches if training else ())

    @functools.cached_property
    def _key(self) -> Hashable:
        return frozenset(fetch.name for fetch in self._core.run.fetches)

    @functools.cached_property
    def _core_feeds(self) -> list[int]:
        """The places of the feeds that the core reads, in the order of their names."""
        ops, feeds = self._core.run.ops, self._run.feeds
        read = (i for i, feed in enumerate(feeds) if any(op in ops for op in feed.consumers()))
        return sorted(read, key=lambda place: feeds[place].name)
