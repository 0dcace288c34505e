"""`monitrain export`."""

import os

from absl import flags

from monitrain.cli import loading, terminal, trained_run
from monitrain.cli.experiment import read_experiment
from monitrain.cli.invocation import Invocation


def run(invocation: Invocation) -> None:
    trained_run.define_checkpoint(invocation)
    text = "The SavedModel's directory; by default export, in the run directory."
    flags.DEFINE_string("output", None, text, invocation.flags)
    experiment = read_experiment(invocation, trained=True, needs_data=False)
    step = trained_run.chosen_step(invocation, experiment)
    path = loading.expanded(
        invocation.flags.output or os.path.join(str(experiment.config.run_dir), "export")
    )
    experiment.trainer().export(path, checkpoint=step, averages=invocation.flags.averages)
    terminal.say(f"Exported step {step:,} to {path}")
