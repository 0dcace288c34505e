"""The flags of the commands that use a trained run."""

import sys
from typing import TYPE_CHECKING, Any

from absl import flags

from monitrain.cli import startup, terminal
from monitrain.cli.call import Call
from monitrain.cli.job import Job
from monitrain.errors import CheckpointError, UsageError

if TYPE_CHECKING:
    from monitrain.checkpoints import Checkpoint


def define_checkpoint(call: Call) -> None:
    flags.DEFINE_string("checkpoint", "latest", "latest, best or a step.", call.flags)


def define_data(call: Call) -> None:
    text = "Which part of the data; by default test, if there is one."
    flags.DEFINE_enum("split", None, ["test", "train"], text, call.flags, case_sensitive=False)
    text = "Stop after this many batches."
    flags.DEFINE_integer("max_batches", None, text, lower_bound=1, flag_values=call.flags)


def chosen_checkpoint(call: Call, path: str) -> "Checkpoint":
    """The checkpoint that `--checkpoint` chooses in `path`."""
    startup.load_tensorflow()
    from monitrain.checkpoints import find_checkpoint

    try:
        return find_checkpoint(path, call.flags.checkpoint.lower())
    except CheckpointError as error:
        raise CheckpointError(str(error).replace("a KeepBestHook", "--keep_best=METRIC")) from None


def chosen_step(call: Call, job: Job) -> int:
    return chosen_checkpoint(call, str(job.config.run_dir)).step


def chosen_data(call: Call, job: Job) -> Any:
    train, test = job.data()
    if call.flags.split == "test" and test is None:
        raise UsageError("The data has no test part. Leave --split out to use all of it.")
    if test is None and call.flags.split is None and "data" not in call.given:
        terminal.say("The data has no test part, so this uses the training data.", sys.stderr)
    return train if test is None or call.flags.split == "train" else test
