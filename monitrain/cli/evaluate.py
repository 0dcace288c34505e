"""`monitrain evaluate`."""

from absl import flags

from monitrain.cli import terminal, trained
from monitrain.cli.call import Call
from monitrain.cli.job import open_job


def run(call: Call) -> None:
    trained.define_checkpoint(call)
    trained.define_data(call)
    flags.DEFINE_bool("json", False, "Print JSON.", call.flags)
    job = open_job(call, trained=True)
    step = trained.chosen_step(call, job)
    data = trained.chosen_data(call, job)
    metrics = job.trainer().evaluate(data, checkpoint=step, max_batches=call.flags.max_batches)
    if call.flags.json:
        terminal.say_json({"step": step, "metrics": metrics})
    else:
        terminal.say(f"step {step:,}  {terminal.listed(metrics)}")
