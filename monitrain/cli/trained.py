"""The flags of the commands that use a trained run."""

import sys
from typing import Any

from absl import flags

from monitrain.cli import startup, terminal
from monitrain.cli.call import Call
from monitrain.cli.job import Job
from monitrain.errors import UsageError


def define_checkpoint(call: Call) -> None:
    flags.DEFINE_string("checkpoint", "latest", "latest, best or a step.", call.flags)


def define_data(call: Call) -> None:
    text = "Which part of the data; by default test, if there is one."
    flags.DEFINE_enum("split", None, ["test", "train"], text, call.flags, case_sensitive=False)
    text = "Stop after this many batches."
    flags.DEFINE_integer("max_batches", None, text, lower_bound=1, flag_values=call.flags)


def chosen_step(call: Call, job: Job) -> int:
    """That of `--checkpoint`. The latest is the newest one that is not damaged."""
    startup.load_tensorflow()
    from monitrain.checkpoints import find_intact

    return find_intact(str(job.config.run_dir), call.flags.checkpoint.lower()).step


def chosen_data(call: Call, job: Job) -> Any:
    train, test = job.data()
    if call.flags.split == "test" and test is None:
        raise UsageError("The data has no test part. Leave --split out to use all of it.")
    if test is None and call.flags.split is None and "data" not in call.given:
        terminal.say("The data has no test part, so this uses the training data.", sys.stderr)
    return train if test is None or call.flags.split == "train" else test
