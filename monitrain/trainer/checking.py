"""`Trainer.check`: what training would do, found out without training."""

import contextlib
import dataclasses
import math

import tensorflow as tf

from monitrain import checkpoints
from monitrain.compiler.plan import Plan
from monitrain.runtime.global_step import find_global_step
from monitrain.runtime.state import RunState
from monitrain.runtime.stepper import Stepper
from monitrain.trainer import preflight
from monitrain.trainer.planner import Planner


@dataclasses.dataclass(frozen=True)
class Report:
    """What `Trainer.check` has to say when nothing is wrong.

    Attributes:
        plan: How steps will run (`path`, from `first_step` on) and why (`reason`).
        notes: What will be mended, and what deserves a look.
    """

    plan: Plan
    notes: list[str]

    def __str__(self) -> str:
        plan = self.plan
        paths = {
            "xla": f"compiled by XLA from step {plan.first_step:,} on",
            "loop": "many steps in a row on TensorFlow's kernels",
            "step": "one step at a time",
        }
        lines = ["No problems found.", f"Path: {plan.path} ({paths[plan.path]}). {plan.reason}"]
        lines += [
            f"Also not compiled: {text}" for text in plan.obstacles if text not in plan.reason
        ]
        lines += [f"Passes: {', '.join(plan.passes)}."] if plan.passes else []
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])


def foresee_plan(
    planner: Planner, trial: tf.compat.v1.Session, directory: str, batch_size: int
) -> Plan:
    """The plan of a run that starts from the weights in `trial` and the state in `directory`."""
    program, data = planner.program, planner.input
    resumes = checkpoints.list_checkpoints(directory)
    saved = checkpoints.find_checkpoint(directory).state().get("hooks", {}) if resumes else {}
    step = int(trial.run(find_global_step(program.graph)))
    if state := saved.get(planner.saved.state_key):
        planner.saved.load_state_dict(state)
    final = data.final_step(step, saved.get(data.state_key, {}).get("data", {}).get("consumed", 0))
    batch = next(iter(preflight.sample_batches(planner)), {})
    feeds = [data.with_extras(batch)] * len(program.runs)
    asked = preflight.declared(program, planner.hooks)
    steps_left = math.inf if final is None else final - step
    choice = planner.choose(feeds, asked, step, steps_left)
    if choice.plan.path == "xla" and not planner.saved.verified:
        # Training compares its first compiled step with the plain one, so this does too.
        state = RunState()
        state.set_step(choice.plan.first_step)
        stepper = Stepper(trial, program.checker, state)
        stepper.follow_plan(planner.blocks(trial, choice))
        feeders = [request for hook, request in asked.items() if hook.only_feeds]
        with contextlib.suppress(tf.errors.OpError):  # A hook may have yet to set something up.
            data.source.initialise(trial)
            stepper.run(planner.prepare(feeds, feeders, None))
        choice = planner.choose(feeds, asked, step, steps_left)
    return choice.plan
