"""Restoring a graph's variables, after comparing them with what the checkpoint holds."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from monitrain import files
from monitrain._tf.checkpoints import reshapes
from monitrain.checkpoints import catalog, contents
from monitrain.checkpoints.catalog import Entry
from monitrain.checkpoints.checkpoint import Checkpoint, require
from monitrain.checkpoints.contents import Item, Saver
from monitrain.checkpoints.reading import DamagedError, opened, read_variables
from monitrain.errors import CheckpointError
from monitrain.graph import describe

_log = logging.getLogger("monitrain")
_MOST_ROWS = 20  # Of each kind.


def restore(
    session: Any, saver: Saver, items: Iterable[Item], checkpoint: Checkpoint, advice: str
) -> list[str]:
    """Restore, which verifies every tensor read. Returns the names that only the checkpoint has."""
    checkpoint.state()
    wanted = {item.name: item for item in items}
    with opened(checkpoint.prefix) as (reader, plain):
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        saved = {name: (dtypes[name], tf.TensorShape(shapes[name])) for name in shapes}
        extra = sorted(saved.keys() - wanted.keys())
        changes = {
            "missing": sorted(wanted.keys() - saved.keys()),
            "reshaped": sorted(
                name
                for name, item in wanted.items()
                if name in saved and not _fits(item, *saved[name], reshapes(saver))
            ),
        }
        if any(changes.values()):
            table = _table({**changes, "extra": extra}, wanted, saved)
            raise CheckpointError(
                f"The model does not match the checkpoint {checkpoint.prefix}:\n{table}\n{advice}"
            )
        try:
            with session.graph.as_default(), files.session_runs(session):
                saver.restore(session, plain)
        except ValueError:  # How a Saver says that the files went away meanwhile.
            require(checkpoint.prefix)
            raise
    return extra


def _fits(item: Item, dtype: tf.DType, shape: tf.TensorShape, reshape: bool) -> bool:
    same_size = reshape and item.shape.num_elements() == shape.num_elements()
    return item.dtype == dtype and (same_size or item.shape.is_compatible_with(shape))


def _table(
    changes: Mapping[str, list[str]], wanted: Mapping[str, Item], saved: Mapping[str, Any]
) -> str:
    rows = [("", "variable", "in the model", "in the checkpoint")]
    for change, names in changes.items():
        for name in names[:_MOST_ROWS]:
            item = wanted.get(name)
            here = describe(item.dtype, item.shape) if item else "-"
            there = describe(*saved[name]) if name in saved else "-"
            rows.append((change, contents.some([name]), here, there))
        if len(names) > _MOST_ROWS:
            rows.append((change, f"and {len(names) - _MOST_ROWS} more", "", ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def load(
    session: Any, directory: files.Path, which: str | int = "latest", saver: Saver | None = None
) -> Checkpoint:
    """Restore the default graph, changing no file. "latest" passes over damaged checkpoints."""
    saver = saver or contents.default_saver()
    items = contents.items_of(saver, session.graph)
    advice = "Build the model with the code and parameters that it was trained with."
    return _newest_readable(directory, which, lambda c: restore(session, saver, items, c, advice))


def find_intact(path: files.Path, which: str | int = "latest") -> Checkpoint:
    """The checkpoint that `load` would restore, found with no graph, by reading it through."""

    def verify(checkpoint: Checkpoint) -> None:
        checkpoint.state()
        for _ in read_variables(checkpoint.prefix):
            pass

    return _newest_readable(path, which, verify)


def newest_good(
    entries: list[Entry], use: Callable[[Entry], object]
) -> tuple[Entry | None, list[tuple[Entry, DamagedError]]]:
    """Try `use` on each, the latest first. Returns the first to work, and those passed over."""
    passed = []
    for entry in reversed(entries):
        try:
            use(entry)
        except DamagedError as error:
            passed.append((entry, error))
        else:
            return entry, passed
    return None, passed


def _newest_readable(
    directory: files.Path, which: str | int, use: Callable[[Checkpoint], object]
) -> Checkpoint:
    """For a reader, to which a checkpoint that the writer has just deleted looks damaged."""
    now = catalog.candidates(directory, which)
    while True:
        entries = now
        found, passed = newest_good(entries, lambda entry: use(entry.checkpoint))
        if not passed or (now := catalog.candidates(directory, which)) == entries:
            break
    if found is None:
        raise CheckpointError("\n".join(str(error) for _, error in passed))
    for _, error in passed:
        _log.warning("%s Using step %d instead.", error, found.checkpoint.step)
    return found.checkpoint
