"""`command.json`: the flags that a run was trained with, so that they need no typing again."""

import contextlib
import dataclasses
import os
from typing import Any

from monitrain import files, records
from monitrain.cli import startup
from monitrain.errors import CheckpointError
from monitrain.flags.config import FIELDS, flattened
from monitrain.flags.parsing import FlagTexts
from monitrain.flags.values import as_text

_FILE = "command.json"
NOT_SAVED = ("run_dir", "progress", "debug_numerics")
"""Options that belong to one start, not to the run."""


@dataclasses.dataclass
class SavedFlags:
    """Anyone may have written what is read back, so it is only ever treated as flags' text.

    Attributes:
        model: `--model`; None if a script chose it.
        data: `--data`, likewise.
        options: Training flags.
        params: Parameters of the model and data functions.
        own: The user's own absl flags. Text may be a secret or name code, so it is left out.
    """

    model: str | None = None
    data: str | None = None
    options: FlagTexts = dataclasses.field(default_factory=dict)
    params: FlagTexts = dataclasses.field(default_factory=dict)
    own: FlagTexts = dataclasses.field(default_factory=dict)

    def write(self, run_dir: str | os.PathLike[str]) -> None:
        path = os.path.join(run_dir, _FILE)
        records.require_own(path, "format_version")
        records.write_versioned(path, dataclasses.asdict(self))


def read_saved_flags(run_dir: str) -> SavedFlags | None:
    """What is known of the run in `run_dir`, or None if there is no run."""
    if files.is_url(run_dir):
        startup.load_tensorflow()
    path = os.path.join(run_dir, _FILE)
    try:
        with files.explained(f"read {path}"):
            content = records.read_versioned(path)
        if content:
            return _checked(content)
        if made_in_python := records.read_record(run_dir):
            return _from_record(made_in_python)
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise CheckpointError(
            f"The record of flags in {run_dir} is damaged: {error!r}. Delete {path} and give the "
            "flags again."
        ) from None
    return SavedFlags() if _has_checkpoints(run_dir) else None


def used_tf1(run_dir: str) -> bool:
    """Whether the run was trained with `--tf1`, found without loading TensorFlow."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, CheckpointError):
        content = {} if files.is_url(run_dir) else records.read_versioned(f"{run_dir}/{_FILE}")
        return (content or {})["options"]["tf1"] == ["true"]
    return False  # A damaged record is reported by `read_saved_flags`.


def _has_checkpoints(run_dir: str) -> bool:
    """Loads TensorFlow only if there may be one, which is never so in a sweep's directory."""
    with files.explained(f"read {run_dir}"):
        names = files.names_in(run_dir)
    if not any(name == "checkpoint" or name.endswith(".index") for name in names):
        return False
    startup.load_tensorflow()
    from monitrain.checkpoints import list_checkpoints

    return bool(list_checkpoints(run_dir))


def _checked(content: dict[str, Any]) -> SavedFlags:
    saved = SavedFlags(
        **{field.name: content[field.name] for field in dataclasses.fields(SavedFlags)}
    )
    lists = [*saved.options.values(), *saved.params.values(), *saved.own.values()]
    lists.append([saved.model or "", saved.data or ""])
    if not all(isinstance(texts, list) and {*map(type, texts)} <= {str} for texts in lists):
        raise ValueError("a flag's value is not text")
    return saved


def _from_record(record: dict[str, Any]) -> SavedFlags:
    options = {
        name: list(map(as_text, value)) if isinstance(value, list | tuple) else [as_text(value)]
        for name, value in flattened(record.get("config", {})).items()
        if name in FIELDS and value != FIELDS[name].default and value != []
    }
    params = {
        name: [repr(value) if "[[" in repr(value) else as_text(value)]
        for name, value in record.get("params", {}).items()
        if "{" not in repr(value) or isinstance(value, str)
    }
    return SavedFlags(options=options, params=params)
