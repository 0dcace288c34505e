"""The flags of the commands that use a trained run."""

import sys
from collections.abc import Mapping
from typing import Any

from absl import flags

from monitrain.cli import startup, terminal
from monitrain.cli.experiment import Experiment
from monitrain.cli.invocation import Invocation
from monitrain.errors import UsageError, unknown_name


def define_checkpoint(invocation: Invocation) -> None:
    """Which weights to use."""
    flags.DEFINE_string("checkpoint", "latest", "latest, best or a step.", invocation.flags)
    text = "Use the weights' moving averages; by default, as the run's --eval_averages says."
    flags.DEFINE_bool("averages", None, text, invocation.flags)


def define_data(invocation: Invocation) -> None:
    text = "Which part of the data: train, test or a set's name; by default test, if there is one."
    flags.DEFINE_string("split", None, text, invocation.flags)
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


def chosen_data(invocation: Invocation, experiment: Experiment, *, one_set: bool = False) -> Any:
    """That of `--split`. Without it, all the evaluation sets, unless only `one_set` will do."""
    (train, test), split = experiment.data(), invocation.flags.split
    startup.load_tensorflow()
    from monitrain.data.eval_sets import named_sets

    sets = named_sets(test, list(map(str, train)) if isinstance(train, Mapping) else ())
    if split is not None:
        parts = {"train": train, **(sets or ({} if test is None else {"test": test}))}
        for name, part in parts.items():
            if name.lower() == split.lower():
                return part
        if test is None and split.lower() == "test":
            raise UsageError("The data has no test part. Leave --split out to use all of it.")
        raise UsageError(unknown_name("--split", split, parts))
    if sets and one_set:
        if "test" not in sets and len(sets) > 1:
            raise UsageError(f"Choose a set with --split: {', '.join(sets)} or train.")
        return sets.get("test", next(iter(sets.values())))
    if test is None and train is not None and "data" not in invocation.given:
        terminal.say("The data has no test part, so this uses the training data.", sys.stderr)
    return train if test is None else test
