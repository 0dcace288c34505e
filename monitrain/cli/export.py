"""`monitrain export`."""

import os

from absl import flags

from monitrain.cli import loading, terminal, trained
from monitrain.cli.call import Call
from monitrain.cli.job import open_job


def run(call: Call) -> None:
    trained.define_checkpoint(call)
    text = "The SavedModel's directory; by default export, in the run directory."
    flags.DEFINE_string("output", None, text, call.flags)
    job = open_job(call, trained=True, needs_data=False)
    step = trained.chosen_step(call, job)
    path = loading.expanded(call.flags.output or os.path.join(str(job.config.run_dir), "export"))
    job.trainer().export(path, checkpoint=step)
    terminal.say(f"Exported step {step:,} to {path}")
