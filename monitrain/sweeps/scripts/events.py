"""A trial's result, from the scalars in its event files."""

import collections
import dataclasses
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.util.tensor_util import make_ndarray

from monitrain.errors import UsageError, unknown_name
from monitrain.result import Result
from monitrain.sweeps.running import MissingMetricError

_POINTS = 1000  # Of each curve, about. The event files keep the rest.
_TIME = re.compile(r"\d{4}[-_]\d\d[-_]\d\d[-_T:.\d]*|\d{8}[-_T.\d]*|\d\d-\d\d[-_]\d\d[-_:\d]+")


def read_result(trial: Path) -> Result:
    """Each scalar is named by its tag, after as much of its directory as tells it from others.

    A time in a directory's name is left out, so that it is the same in each trial and each start.
    """
    homes = {
        file: [part for each in file.parent.relative_to(trial).parts if (part := _untimed(each))]
        for file in (Path(top, name) for top, _, names in os.walk(trial) for name in names)
        if "tfevents" in file.name and file.suffix != ".hparams" and not file.is_symlink()
    }
    shared = len(os.path.commonprefix(list(homes.values())))  # noqa: RUF071, as these are lists.
    several = any(parts[shared:] for parts in homes.values())
    logged = collections.defaultdict(list)
    for file, parts in homes.items():
        prefix = "/".join(parts[shared:] or ["."]) + "/" if several else ""
        for tag, time, step, value in _scalars(file):
            logged[prefix + tag].append((time, step, value))
    names = sorted(logged, key=lambda name: (name.count("/"), name))  # The table shows the first.
    history = {name: _curve(logged[name]) for name in names}
    step = max((curve[-1][0] for curve in history.values()), default=0)
    return Result(step, "exit", {name: curve[-1][1] for name, curve in history.items()}, history)


def with_metric(metric: str, result: Result) -> Result:
    """`result`, in which the one scalar whose name is or ends with `metric` has that name."""
    names = list(result.metrics)
    found = [metric] if metric in names else [n for n in names if n.endswith(f"/{metric}")]
    if not names:
        raise MissingMetricError("The script wrote no scalar summaries in its trial's directory.")
    if not found:
        raise MissingMetricError(f"{unknown_name('metric', metric, names)} Give one as --metric.")
    if len(found) > 1:
        raise UsageError(f"{metric!r} may be any of {', '.join(found)}. Give one as --metric.")
    history = {metric if name == found[0] else name: v for name, v in result.history.items()}
    metrics = {name: curve[-1][1] for name, curve in history.items()}
    return dataclasses.replace(result, metrics=metrics, history=history)


def _untimed(name: str) -> str:
    return _TIME.sub("", name).strip("-_")


def _curve(points: list[tuple[float, int, float]]) -> list[tuple[int, float]]:
    """Where a later start went back to an earlier step, its values replace the first start's."""
    curve: list[tuple[int, float]] = []
    for _, step, value in sorted(points, key=lambda point: point[:2]):
        while curve and curve[-1][0] >= step:
            curve.pop()
        curve.append((step, value))
    return curve[:: -(1 + len(curve) // _POINTS)][::-1]


def _scalars(file: Path) -> Iterator[tuple[str, float, int, float]]:
    plugins: dict[str, str] = {}  # A tag's metadata may come with its first value alone.
    for event in _events(file):
        for value in event.summary.value:
            plugin = plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
            if (number := _number(value, plugin)) is not None:
                yield value.tag, event.wall_time, event.step, number


def _number(value: summary_pb2.Summary.Value, plugin: str) -> float | None:
    if value.HasField("simple_value"):
        return value.simple_value
    if plugin == "scalars" and (array := make_ndarray(value.tensor)).size == 1:
        return float(array.item())
    return None


def _events(file: Path) -> Iterator[event_pb2.Event]:
    """Up to a record that a kill cut short. TensorBoard's own reader would import TensorFlow."""
    size = file.stat().st_size
    with open(file, "rb") as records:
        while len(header := records.read(12)) == 12:
            length, _ = struct.unpack("<QI", header)
            if records.tell() + length + 4 > size:
                return
            try:
                yield event_pb2.Event.FromString(records.read(length + 4)[:-4])
            except DecodeError:
                return
