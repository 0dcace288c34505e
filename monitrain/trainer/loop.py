"""The training loop."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from monitrain.compiler.fused import FusedLoop
from monitrain.config import Config
from monitrain.diagnostics.numerics import diverged_error
from monitrain.errors import FeedError
from monitrain.feeds import Prepared, Request
from monitrain.hooks import CheckpointSaverHook
from monitrain.runtime.group import Turn
from monitrain.runtime.member import Member
from monitrain.runtime.view import RunView
from monitrain.session.creator import Creator
from monitrain.session.forensics import may_have_torn
from monitrain.session.monitored import Session
from monitrain.trainer import planning, preflight
from monitrain.trainer.fusion import Fusion
from monitrain.trainer.program import Program
from monitrain.trainer.supply import Supply


class TrainingSession(Session):
    """A session that knows the data and the step, and so can run the loop itself."""

    _caller = preflight.TRAINING

    def __init__(
        self,
        program: Program,
        supply: Supply,
        hooks: Sequence[Any],
        run: RunView,
        creator: Creator,
        config: Config,
        feed_rules: Iterable[Callable[..., str | None]],
    ) -> None:
        self._program, self._supply, self._config = program, supply, config
        self._loss: Any = None
        self._precedents = planning.Precedents(config.batch_size)
        super().__init__(
            [*hooks, self._precedents],
            run,
            creator,
            feed_rules=feed_rules,
            fast=config.fast,
            debug_numerics=config.debug_numerics,
        )

    def train(self) -> None:
        """Take steps until something stops the run. Signals and recovery fall between them."""
        while not self.should_stop():
            self._guarded(self._advance)
        if self._loss is not None and self._config.log_every_steps:
            self._run.log({"train/loss": self._loss})

    def _advance(self) -> None:
        if not self._run_block() and (feeds := self._supply.next_feeds()):
            self._run_step(feeds)

    def _run_block(self) -> int:
        """Run as many steps as no hook needs to see, in one go."""
        fusion, step = self._fusion, self._run.step
        if fusion is None or not (quiet := self._group.quiet_steps()):
            return 0
        if steps := fusion.fill(step, quiet, self._columns):
            self._run_loop(fusion.loop_at(step), steps)
            fusion.pace(steps)
        return steps

    def _run_step(self, feeds: list[dict[Any, Any]]) -> None:
        """Run one step with its hooks."""
        self._earlier_feeds = feeds[:-1]
        try:
            self._run_once(self._program.runs[-1], feeds[-1], None, None)
        except tf.errors.OutOfRangeError as error:
            if error is self._foreign or not self._supply.ran_out(error):
                raise
            self._run.torn = False

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self._foreign = error  # The loop has dealt with the end of the data; this is not it.
        return super().__exit__(kind, error, traceback)

    def _begin(self) -> None:
        super()._begin()
        self._program.begun = True
        preflight.inspect(self._program, self._supply, self._group, self._checker, self._config)

    def _start(self, session: tf.compat.v1.Session, coord: Any) -> None:
        self._fusion: Fusion | None = None
        self._planned = False
        super()._start(session, coord)

    def _is_between_steps(self) -> bool:
        source = self._supply.source  # A generator may keep us waiting for ever.
        return not self._busy or (source is not None and source.waiting and len(self._busy) == 1)

    def _is_foreign(self, prepared: Prepared, error: tf.errors.OutOfRangeError) -> bool:
        return False  # The supply knows its own readers.

    def _execute(self, turn: Turn) -> list[Any]:
        run, program = self._run, self._program
        *earlier, last = self._prepare(turn.requests, turn.step)
        if not self._planned:
            self._plan(turn)
        fusion, signature = self._fusion, last.signature
        places = list(map(id, signature.fetches))  # Comparing tensors is slow.
        own = [places.index(id(fetch)) for fetch in program.runs[-1]]
        flat = fusion.watched_step(run.step, last) if fusion and turn.options is None else None
        if fusion and flat is not None:
            self._run_loop(fusion.loop_at(run.step), 1)
            for slot, value in zip(own, (run.step, self._loss), strict=False):
                flat[slot] = value
        else:
            for prepared in earlier:
                self._call(prepared, turn)
            flat = self._call(last, turn)
            self._completed(1, int(flat[own[0]]), flat[own[1]] if len(own) > 1 else None)
            self._require_finite(lambda: dict(zip(signature.feeds, last.values, strict=True)))
        return self._executor.results(last, flat)

    def _prepare(self, requests: Sequence[Request], step: int) -> list[Prepared]:
        """Check all of a step's runs before any starts. Hooks feed each, but fetch in the last."""
        if not self._earlier_feeds:
            return [self._checker.prepare(requests, step)]
        earlier = [
            [Request(self._caller, fetches, feeds), *map(preflight.feeds_only, requests[1:])]
            for fetches, feeds in zip(self._program.runs, self._earlier_feeds, strict=False)
        ]
        return [self._checker.prepare(each, step) for each in (*earlier, requests)]

    def _plan(self, turn: Turn) -> None:
        """The first step shows what hooks really feed, and the shapes of things."""
        program, supply, members = self._program, self._supply, self._group.members
        preflight.inspect_first_step(program, members, turn)
        self._planned = True
        fast, rules = self._config.fast and not self._debug, bool(self._checker.rules)
        if planning.obstacle(program, supply, fast=fast, rules=rules):
            return

        def step_with(hooks: Sequence[Member]) -> list[Prepared]:
            slots = dict.fromkeys([0, *(turn.slots.get(member, 0) for member in hooks)])
            return self._prepare([turn.requests[slot] for slot in slots], turn.step)

        feeders = [member for member in members if member.only_feeds]
        try:
            runs = step_with(feeders)
        except FeedError:  # Some other hook feeds what the step needs.
            return
        if watchers := [member for member in members if member.sees_every_step]:
            verdict = planning.asks_little(runs[-1], step_with(feeders + watchers)[-1])
            if not self._precedents.allow(" ".join(member.label for member in watchers), verdict):
                return
        shapes = self._precedents.usual_shapes(planning.shapes_of(runs[0]))
        plan = planning.plan_for(runs, shapes, self._creator.config)
        if plan.path == "xla" or (plan.path == "loop" and not watchers):
            self._fusion = Fusion(self._run.session, program, supply, runs, feeders, shapes, plan)
            fed = turn.requests[0].feed_dict or {}
            self._columns = [name for name, key in program.model.inputs.items() if key in fed]

    def _run_loop(self, loop: FusedLoop, steps: int) -> None:
        run, program = self._run, self._program
        run.torn = True
        try:
            _, loss = loop.run(steps)
        except Exception as error:
            self._completed(loop.completed, run.step + loop.completed, None)
            run.torn = len(program.runs) > 1 or may_have_torn(error, program.ops)
            raise
        self._completed(loop.completed, run.step + loop.completed, loss)
        row = loop.completed * len(program.runs) - 1
        self._require_finite(lambda: {feed: rows[row] for feed, rows in loop.buffers.items()})

    def _completed(self, steps: int, step: int, loss: Any) -> None:
        run = self._run
        self._supply.consume(steps)
        run.step, run.torn, self._loss = step, False, loss
        run.revision += 1

    def _require_finite(self, feeds: Callable[[], dict[tf.Tensor, Any]]) -> None:
        run = self._run
        if self._loss is not None and not math.isfinite(self._loss):
            savers = run.find(CheckpointSaverHook)[:1]
            names = [n for saver in savers for n in saver.open(self._graph).diverged(run.session)]
            raise diverged_error(run.step, loss=float(self._loss), variables=names, feeds=feeds())
