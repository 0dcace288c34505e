"""Every training option, defined once. Flags, help and the run record derive from these fields."""

import dataclasses
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

from monitrain.errors import UsageError


def _option(default: Any, kind: type, help: str, *, least: float | None = None) -> Any:
    """A field whose metadata is all that a flag needs. `tuple` means a list of strings."""
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, "least": least})


def _cleaned(field: dataclasses.Field[Any], value: Any) -> Any:
    """Return `value` as the plain type of its field, or say what the field takes."""
    kind, least = field.metadata["kind"], field.metadata["least"]
    if value is None and "None" in str(field.type):
        return None
    if kind is WarmStart:
        return value if isinstance(value, WarmStart) else WarmStart(value)
    if kind is str and isinstance(value, str | os.PathLike) and os.fspath(value):
        return os.fspath(value)
    if kind is bool and value in (True, False):
        return bool(value)
    if kind is tuple and isinstance(value, Iterable):
        if isinstance(value, Mapping):
            return tuple(f"{old}={new}" for old, new in value.items())
        return (value,) if isinstance(value, str) else tuple(map(str, value))
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if kind in (int, float) and number and least <= value < 2**63 and kind(value) == value:
        return kind(value)
    wanted = {
        str: "a path",
        bool: "True or False",
        tuple: "a list of patterns",
        int: f"a whole number, {least} or more",
        float: f"a number, {least} or more",
    }
    raise UsageError(f"{field.name}={value!r} is not valid: it must be {wanted[kind]}.")


class _Options:
    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _cleaned(field, getattr(self, field.name)))


@dataclasses.dataclass(frozen=True)
class WarmStart(_Options):
    """Where a new run takes its first weights from. Patterns are regular expressions."""

    source: str | os.PathLike[str] = _option(
        dataclasses.MISSING, str, "A run directory, SavedModel or checkpoint prefix."
    )
    include: Iterable[str] = _option((), tuple, "Load only variables that match these patterns.")
    exclude: Iterable[str] = _option((), tuple, "Do not load variables that match these patterns.")
    rename: Mapping[str, str] | Iterable[str] = _option(
        (), tuple, "OLD=NEW: the checkpoint's names that match the pattern OLD are now NEW."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(_Options):
    """How to train. With neither `last_step` nor `epochs`, training is one pass over the data."""

    run_dir: str | os.PathLike[str] | None = _option(
        None, str, "Where checkpoints and logs go; a run found there is resumed."
    )
    last_step: int | None = _option(None, int, "Stop when the global step reaches this.", least=0)
    epochs: int | None = _option(None, int, "Stop after this many passes over the data.", least=0)
    batch_size: int = _option(64, int, "Examples in a batch, when the data is arrays.", least=1)
    accumulate: int = _option(1, int, "Make each step from this many batches, as if one.", least=1)
    shuffle: bool = _option(True, bool, "Put arrays in a new order for each epoch.")
    seed: int | None = _option(
        None, int, "Seeds weights, random ops and shuffling; drawn and recorded if unset.", least=0
    )
    save_every_steps: int | None = _option(None, int, "Save at multiples of this step.", least=1)
    save_every_secs: float | None = _option(600.0, float, "Save at least this often.", least=0)
    keep_checkpoints: int | None = _option(5, int, "How many recent checkpoints stay.", least=1)
    eval_every_steps: int | None = _option(
        None, int, "Evaluate at multiples of this step, as well as at the end.", least=1
    )
    eval_max_batches: int | None = _option(
        None, int, "Evaluate on only this many batches, as for data that never ends.", least=1
    )
    eval_averages: bool | None = _option(
        None, bool, "Evaluate, predict and export with the weights' moving averages."
    )
    log_every_steps: int | None = _option(
        100, int, "Record metrics and summaries at multiples of this step.", least=1
    )
    graph_summaries: bool = _option(
        True, bool, "Write the graph's own summaries at each logged step."
    )
    progress: bool = _option(True, bool, "Show the model summary and progress while training.")
    fast: bool = _option(True, bool, "Run many steps in one call, compiled where that is faster.")
    devices: int = _option(1, int, "Split each batch over this many GPUs, or else CPUs.", least=1)
    deterministic: bool = _option(False, bool, "Use only TensorFlow's deterministic kernels.")
    mixed_precision: bool = _option(False, bool, "Multiply in bfloat16 if the processor can.")
    debug_numerics: bool = _option(False, bool, "Find the op that makes a NaN or Inf (slow).")
    warm_start: WarmStart | str | os.PathLike[str] | None = _option(
        None, WarmStart, "Take the first weights from this run directory, SavedModel or checkpoint."
    )
    freeze: Iterable[str] = _option((), tuple, "Do not train variables that match these patterns.")


def debug_requested() -> bool:
    """Whether the environment turns `debug_numerics` on, for programs that have no `Config`."""
    return os.environ.get("MONITRAIN_DEBUG", "0") not in ("", "0")
