"""`monitrain evaluate`."""

from collections.abc import Mapping
from typing import Any

from absl import flags

from monitrain.cli import terminal, trained_run
from monitrain.cli.experiment import read_experiment
from monitrain.cli.invocation import Invocation
from monitrain.errors import UsageError
from monitrain.report.text import listed


def run(invocation: Invocation) -> None:
    trained_run.define_checkpoint(invocation)
    trained_run.define_data(invocation)
    flags.DEFINE_bool("json", False, "Print JSON.", invocation.flags)
    flags.DEFINE_bool(
        "watch", False, "Evaluate each new checkpoint until training ends.", invocation.flags
    )
    experiment = read_experiment(invocation, trained=True)

    def report(step: int, metrics: Mapping[str, Any]) -> None:
        if invocation.flags.json:
            terminal.say_json({"step": step, "metrics": metrics})
        else:
            terminal.say(f"step {step:,}  {listed(metrics)}")

    limit, averages = invocation.flags.max_batches, invocation.flags.averages
    if not invocation.flags.watch:
        step = trained_run.chosen_step(invocation, experiment)
        data = trained_run.chosen_data(invocation, experiment)
        trainer = experiment.trainer()
        report(step, trainer.evaluate(data, checkpoint=step, max_batches=limit, averages=averages))
    elif invocation.flags.checkpoint.lower() != "latest":
        raise UsageError("--watch follows the latest checkpoint, so it takes no --checkpoint.")
    else:
        data, trainer = trained_run.chosen_data(invocation, experiment), experiment.trainer()
        from monitrain.trainer.following import follow

        follow(trainer, data, max_batches=limit, averages=averages, report=report)
