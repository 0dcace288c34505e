"""`monitrain evaluate`."""

from collections.abc import Mapping
from typing import Any

from absl import flags

from monitrain.cli import terminal, trained
from monitrain.cli.call import Call
from monitrain.cli.job import open_job
from monitrain.errors import UsageError


def run(call: Call) -> None:
    trained.define_checkpoint(call)
    trained.define_data(call)
    flags.DEFINE_bool("json", False, "Print JSON.", call.flags)
    flags.DEFINE_bool(
        "watch", False, "Evaluate each new checkpoint until training ends.", call.flags
    )
    job = open_job(call, trained=True)

    def report(step: int, metrics: Mapping[str, Any]) -> None:
        if call.flags.json:
            terminal.say_json({"step": step, "metrics": metrics})
        else:
            terminal.say(f"step {step:,}  {terminal.listed(metrics)}")

    limit = call.flags.max_batches
    if not call.flags.watch:
        step = trained.chosen_step(call, job)
        data = trained.chosen_data(call, job)
        report(step, job.trainer().evaluate(data, checkpoint=step, max_batches=limit))
    elif call.flags.checkpoint.lower() != "latest":
        raise UsageError("--watch follows the latest checkpoint, so it takes no --checkpoint.")
    else:
        data, trainer = trained.chosen_data(call, job), job.trainer()
        from monitrain.trainer.following import follow

        follow(trainer, data, max_batches=limit, report=report)
