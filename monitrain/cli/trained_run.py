"""The flags of the commands that use a trained run."""

import sys
from typing import Any

from absl import flags

from monitrain.cli import startup, terminal
from monitrain.cli.experiment import Experiment
from monitrain.cli.invocation import Invocation
from monitrain.errors import UsageError


def define_checkpoint(invocation: Invocation) -> None:
    flags.DEFINE_string("checkpoint", "latest", "latest, best or a step.", invocation.flags)


def define_data(invocation: Invocation) -> None:
    text = "Which part of the data; by default test, if there is one."
    flags.DEFINE_enum(
        "split", None, ["test", "train"], text, invocation.flags, case_sensitive=False
    )
    text = "Stop after this many batches."
    flags.DEFINE_integer("max_batches", None, text, lower_bound=1, flag_values=invocation.flags)


def chosen_step(invocation: Invocation, experiment: Experiment) -> int:
    """That of `--checkpoint`, whose parameters `experiment` takes. "latest" skips damaged ones."""
    startup.load_tensorflow()
    from monitrain.checkpoints import find_intact
    from monitrain.trainer import record

    checkpoint = find_intact(str(experiment.config.run_dir), invocation.flags.checkpoint.lower())
    own = record.recorded_facts(record.of(checkpoint))
    experiment.params |= {name: own[name] for name in experiment.left_to_checkpoint & own.keys()}
    return checkpoint.step


def chosen_data(invocation: Invocation, experiment: Experiment) -> Any:
    train, test = experiment.data()
    if invocation.flags.split == "test" and test is None:
        raise UsageError("The data has no test part. Leave --split out to use all of it.")
    if test is None and invocation.flags.split is None and "data" not in invocation.given:
        terminal.say("The data has no test part, so this uses the training data.", sys.stderr)
    return train if test is None or invocation.flags.split == "train" else test
