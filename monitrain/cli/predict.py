"""`monitrain predict`."""

import csv
import io
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from absl import flags

from monitrain import files
from monitrain.cli import loading, terminal, trained_run
from monitrain.cli.experiment import read_experiment
from monitrain.cli.invocation import Invocation
from monitrain.errors import UsageError
from monitrain.sweeps.reports import never_a_formula

_MAX_COLUMNS = 16_384  # All that a spreadsheet holds.


def run(invocation: Invocation) -> None:
    trained_run.define_checkpoint(invocation)
    trained_run.define_data(invocation)
    text = "An .npz or .csv file; by default predictions.npz, in the run directory."
    flags.DEFINE_string("output", None, text, invocation.flags)
    experiment = read_experiment(invocation, trained=True)
    default = os.path.join(str(experiment.config.run_dir), "predictions.npz")
    path = loading.expanded(invocation.flags.output or default)
    encode = {".npz": _npz, ".csv": _csv}.get(os.path.splitext(path)[1].lower())
    if not encode:
        raise UsageError(f"--output={path!r} is not valid: it must end in .npz or .csv.")
    if experiment.saved_flags.data and os.path.realpath(path) == os.path.realpath(
        experiment.saved_flags.data
    ):
        raise UsageError(f"--output={path!r} would overwrite the data. Choose another file.")
    step = trained_run.chosen_step(invocation, experiment)
    data = trained_run.chosen_data(invocation, experiment, one_set=True)
    limit, averages = invocation.flags.max_batches, invocation.flags.averages
    trainer = experiment.trainer()
    outputs = trainer.predict(data, checkpoint=step, max_batches=limit, averages=averages)
    target = files.absolute(path)
    with files.explained(f"write {path}"):
        files.make_directory(os.path.dirname(target))
        files.replace(target, encode(outputs))
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
    terminal.say(f"Wrote {shapes} from step {step:,} to {path}")


def _npz(outputs: Mapping[str, np.ndarray]) -> bytes:
    """Not `np.savez`, which would take an output named "file" for its own argument."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, _portable(array), allow_pickle=False)
    return content.getvalue()


def _portable(array: np.ndarray) -> np.ndarray:
    """The same values in a type that NumPy loads by itself: no objects and no bfloat16."""
    if array.dtype.hasobject:
        return array.astype(bytes)
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array


def _csv(outputs: Mapping[str, np.ndarray]) -> bytes:
    """A row for each example, and a column for each value."""
    sizes = {name: len(array) for name, array in outputs.items()}
    if len(set(sizes.values())) > 1:
        raise UsageError(f"The outputs differ in length, {sizes}, so write an .npz, not a CSV.")
    if sum(array[:1].size for array in outputs.values()) > _MAX_COLUMNS:
        raise UsageError(f"The outputs need over {_MAX_COLUMNS:,} columns, so write an .npz.")
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        _cell("_".join(map(str, (name, *index))))
        for name, array in outputs.items()
        for index in np.ndindex(array.shape[1:])
    )
    for parts in zip(*(array.reshape(len(array), -1) for array in outputs.values()), strict=True):
        writer.writerow(_cell(value) for part in parts for value in part)
    content = text.getvalue()
    # Without the mark, Excel takes UTF-8 for the local code page.
    return content.encode("ascii" if content.isascii() else "utf-8-sig")


def _cell(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return never_a_formula(value) if isinstance(value, str) else str(value)
