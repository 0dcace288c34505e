"""Puts a run's parts together: its hooks, its planner, its session and its loop."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tensorflow.compat import v1

from monitrain.cluster.roles import Role
from monitrain.config import Config, debug_requested
from monitrain.diagnostics.numerics import NumericsWatch
from monitrain.errors import UsageError
from monitrain.feeds import FeedChecker, Rule
from monitrain.hooks.summaries import closing_new_writers
from monitrain.runtime.driver import HookDriver
from monitrain.runtime.entry import is_known
from monitrain.runtime.saved_plan import SavedPlan
from monitrain.runtime.shared import Runtime
from monitrain.runtime.stepper import Stepper
from monitrain.session.connector import Connector
from monitrain.session.monitored import DrivenSession
from monitrain.session.recovery import RetryingCreator
from monitrain.session.savers import restorer
from monitrain.trainer import preflight
from monitrain.trainer.input import TrainingInput
from monitrain.trainer.loop import Loop
from monitrain.trainer.planner import Planner
from monitrain.trainer.program import Program


@dataclasses.dataclass(eq=False)
class Training:
    """One call of `check` or `train`. Use it with the program's graph open and the default."""

    program: Program
    input: TrainingInput
    hooks: list[Any]
    role: Role
    config: Config
    session_config: v1.ConfigProto
    rules: Sequence[Rule]

    def begin(self, runtime: Runtime, *, plain_hooks: bool) -> tuple[HookDriver, Planner]:
        """Let the hooks add their ops and declare their needs."""
        program, saved = self.program, SavedPlan(self.config.batch_size)
        if self.config.accumulate > 1 and (self.config.devices > 1 or not self.role.is_alone):
            raise UsageError(
                "accumulate is for one process and one device. Leave it out: with all-reduce, each "
                "worker adds its batch to the step."
            )
        driver = HookDriver(self.hooks, runtime)
        runtime.add_hook(saved)
        with closing_new_writers(runtime):
            driver.begin(plain_hooks=plain_hooks)
        self.input.watch_graph()
        checker = FeedChecker(program.graph, rules=self.rules, can_skip_hooks=False)
        fast, alone = self.config.fast and not self._debugs, self.role.is_alone
        entries, session_config = driver.entries, self.session_config
        return driver, Planner(
            program, self.input, entries, checker, saved, session_config, fast, alone
        )

    def run(self, runtime: Runtime, scaffold: v1.train.Scaffold, directory: str) -> str:
        """Check, restore and train. Returns the path that the steps took."""
        program, source, state = self.program, self.input.source, runtime.state
        self.hooks = self.role.select_hooks(self.hooks, program, self.input)
        with runtime.resources:
            driver, planner = self.begin(runtime, plain_hooks=True)
            program.begun = True
            peek = source.reads_ahead or not source.fed
            preflight.inspect(planner, self.config.batch_size, peek=peek)

            def make_stepper(raw: v1.Session) -> Stepper:
                watch = (
                    NumericsWatch(raw, runtime.directory, loss=program.loss)
                    if self._debugs
                    else None
                )
                fast, outputs = (
                    self.config.fast,
                    {"new_step": program.new_step, "loss": program.loss},
                )
                return Stepper(raw, planner.checker, state, fast=fast, debug=watch, **outputs)

            find_restore = restorer(directory, self.hooks, scaffold)
            connector = Connector(runtime, scaffold, find_restore, self.session_config)
            connect = self.role.connection(connector, directory)
            creator = RetryingCreator(connect, state, self.role.max_wait_secs)
            session = DrivenSession(driver, creator, make_stepper)
            session.interrupts.is_idle = lambda: source.waiting  # It may wait for ever.
            loop = Loop(session, planner, self.role)
            try:
                loop.train()
                self._before_hooks_end(session)
            except BaseException as error:
                session.close_after(error)
                raise
            session.close()
        self.role.finish()
        return loop.path

    @property
    def _debugs(self) -> bool:
        return self.config.debug_numerics or debug_requested()

    def _before_hooks_end(self, session: DrivenSession) -> None:
        runtime, loss = session.hooks.runtime, session.stepper.last_loss
        if loss is not None and self.config.log_every_steps:
            runtime.metrics.write(runtime.state.step, {"train/loss": loss})
        users = (entry for entry in session.hooks.entries if not is_known(entry.hook))
        if runtime.state.has_stepped and any(entry.overrides("end") for entry in users):
            runtime.state.note_change()  # It may change the weights, as by swapping in averages.
