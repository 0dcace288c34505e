"""The training loop."""

import math
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.hooks import stops_quietly_on_nan
from monitrain.cluster.roles import Action, Role
from monitrain.diagnostics.numerics import diverged_error
from monitrain.feeds import Request
from monitrain.hooks.saver import CheckpointSaverHook, main_saver
from monitrain.runtime.request import StepRequest
from monitrain.runtime.stepper import Stepper
from monitrain.session.monitored import DrivenSession
from monitrain.trainer import preflight
from monitrain.trainer.feeders import fill_from_hooks
from monitrain.trainer.planner import TRAINING, Planner

_Args, _Context = v1.train.SessionRunArgs, v1.train.SessionRunContext  # `v1` is slow to ask.
_SPEED_OF_PATH = {"step": 0, "loop": 1, "xla": 2}


class Loop:
    """Takes steps in a session until the role says to stop.

    Attributes:
        path: The fastest way in which steps have run.
    """

    def __init__(self, session: DrivenSession, planner: Planner, role: Role) -> None:
        self.path = "step"
        self._session, self._planner, self._role = session, planner, role
        self._program, self._input, self._hooks = planner.program, planner.input, session.hooks
        self._runtime, self._state = session.hooks.runtime, session.hooks.runtime.state
        self._planned: Stepper | None = None
        self._started: Stepper | None = None
        self._quiet_nan = any(map(stops_quietly_on_nan, self._runtime.hooks.values()))

    def train(self) -> None:
        """Signals and recoveries fall between two calls of `_advance`."""
        with self._role.training(self._session):
            while self._session.guarded(self._advance) is not Action.STOP:
                pass

    def _advance(self) -> Action:
        stepper = self._session.stepper
        try:
            if self._started is not stepper:  # The first session, or one after a recovery.
                self._started = stepper
                self._role.session_started(self._session)
            action = self._role.next_action(self._session)
            if action is Action.STEP and not self._run_unwatched_steps(stepper):
                self._run_watched_step(stepper)
            return action
        except tf.errors.OutOfRangeError as error:
            if not self._input.ran_out(error):
                raise
            self._state.mark_consistent()
            return Action.WAIT
        except (tf.errors.OpError, RuntimeError) as error:
            self._role.explain(error, self._session)
            raise

    def _run_unwatched_steps(self, stepper: Stepper) -> int:
        """Run as many steps as no hook needs to see, in one go, and return how many."""
        blocks, step = stepper.blocks, self._state.step
        if not (
            blocks and self._input.source.fills_blocks and (most := self._hooks.unwatched_steps())
        ):
            return 0
        buffers = blocks.at(step).buffers
        steps = self._input.fill(buffers, blocks.room(step, most))
        if steps := fill_from_hooks(self._planner, buffers, step, steps):
            try:
                stepper.run_block(steps)
            finally:
                self._input.advance(self._state.step - step)
                if blocks.read_too_far:
                    self._input.source.distrust_iterators()
                if self._state.step > step:  # Also if the graph's input ran out after that.
                    self._note_steps(stepper, "loop")
            self._check_loss(stepper)
        return steps

    def _run_watched_step(self, stepper: Stepper) -> None:
        """Run one step with its hooks."""
        if (feeds := self._input.next_feeds()) is None:
            return
        program, observed = self._program, self._program.observed
        fetches, fed = program.runs[observed], feeds[observed]
        advance = 1 if program.counter.adds_one else max(1, stepper.expected_advance(program.runs))
        context = _Context(_Args(fetches, fed), self._runtime.session)
        request = StepRequest(context, Request(TRAINING, fetches, fed), self._state.step + advance)
        self._hooks.before_run(request)
        runs = self._planner.prepare(feeds, request.requests[1:], request.step)
        if self._planned is not stepper:
            self._plan(stepper, feeds, request)
            session, counter = self._runtime.session, stepper.global_step.tensor
            self._planner.schedule_fusion(session, runs, counter, self._state.step)
        observed -= feeds[:observed].count(None)
        results = stepper.run(runs, request.options, request.metadata, observed=observed)
        self._input.advance(1)
        self._note_steps(stepper, "step")
        self._check_loss(stepper)
        self._hooks.after_run(request, results)

    def _plan(self, stepper: Stepper, feeds: list[Any], request: StepRequest) -> None:
        """The first step shows what hooks really feed, and the shapes of things."""
        planner, step, final = self._planner, self._state.step, self._runtime.final_step()
        preflight.inspect_first_step(planner, request)
        asked = {hook: request.requests[slot] for hook, slot in request.asked.items() if slot}
        choice = planner.choose(feeds, asked, step, math.inf if final is None else final - step)
        self._input.take_columns_from(feeds[-1])
        stepper.follow_plan(planner.blocks(self._runtime.session, choice), choice.step)
        self._planned = stepper

    def _note_steps(self, stepper: Stepper, path: str) -> None:
        self._state.note_step_taken()
        if stepper.blocks and stepper.blocks.compiled_steps:
            path = "xla"
        if _SPEED_OF_PATH[path] > _SPEED_OF_PATH[self.path]:
            self.path = path

    def _check_loss(self, stepper: Stepper) -> None:
        if stepper.last_loss is None or math.isfinite(stepper.last_loss):
            return
        if self._quiet_nan:
            self._state.request_stop("requested by NanTensorHook")
            return
        runtime, variables = self._runtime, []
        if runtime.find(CheckpointSaverHook):
            variables = main_saver(runtime).open(self._program.graph).diverged(runtime.session)
        loss, feeds = float(stepper.last_loss), stepper.last_feeds()
        raise diverged_error(self._state.step, loss=loss, variables=variables, feeds=feeds)
