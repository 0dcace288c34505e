"""Reads `TF_CONFIG`: who is in the cluster, and which of them this process is."""

import dataclasses
import json
import math
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from monitrain.errors import UsageError, unknown_name

_JOBS = ("chief", "master", "worker", "ps", "evaluator")  # "master" is the chief's older name.
_ADDRESS = re.compile(r"(\[[\w:.%]+\]|[\w.-]+):([0-9]{1,5})")
TIMEOUT = "MONITRAIN_PEER_TIMEOUT"
_DEFAULT_TIMEOUT = "300"


class Task(NamedTuple):
    job: str
    number: int
    address: str

    @property
    def device(self) -> str:
        return f"/job:{self.job}/replica:0/task:{self.number}"

    def __str__(self) -> str:
        return f"{self.job} {self.number}" + (f" at {self.address}" if self.address else "")


@dataclasses.dataclass(frozen=True)
class Layout:
    """A cluster as one of its tasks sees it.

    Attributes:
        trainers: The tasks that take steps, the chief first.
        servers: The parameter servers.
        patience: How many seconds a task may be out of reach.
    """

    me: Task
    trainers: tuple[Task, ...]
    servers: tuple[Task, ...]
    patience: float

    @property
    def chief(self) -> Task:
        return self.trainers[0]

    @property
    def is_chief(self) -> bool:
        return self.me == self.chief

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self.trainers + self.servers

    @property
    def shard(self) -> tuple[int, int]:
        return self.trainers.index(self.me), len(self.trainers)


def read_layout() -> Layout | None:
    """The environment's cluster, or None if this process is on its own."""
    text = os.environ.get("TF_CONFIG", "").strip()
    try:
        config = json.loads(text or "{}")
    except ValueError as error:
        raise UsageError(f"TF_CONFIG is not JSON ({error}): {reprlib.repr(text)}") from None
    _require(isinstance(config, dict), "", config, 'an object with "cluster" and "task"')
    task = config.get("task")
    if not config.get("cluster") and not task and set(config) <= {"cluster", "task", "environment"}:
        return None
    jobs = _jobs(config.get("cluster"))
    protocol = config.get("rpc_layer", "grpc")
    _require(protocol == "grpc", ".rpc_layer", protocol, '"grpc"')
    chiefs = jobs["chief"] + jobs["master"]
    _require(len(chiefs) <= 1, ".cluster.chief", [c.address for c in chiefs], "one address")
    trainers = chiefs + jobs["worker"]
    _require(bool(trainers), ".cluster", config["cluster"], 'a cluster with a "chief" or "worker"')
    layout = Layout(_me(task, jobs), trainers, jobs["ps"], _patience())
    return None if layout.tasks == (layout.me,) else layout


def _jobs(cluster: Any) -> dict[str, tuple[Task, ...]]:
    _require(isinstance(cluster, dict), ".cluster", cluster, 'like {"worker": ["host:2222"]}')
    jobs: dict[str, tuple[Task, ...]] = dict.fromkeys(_JOBS, ())
    seen = set()
    for job, addresses in cluster.items():
        if job not in _JOBS:
            raise UsageError(f"TF_CONFIG.cluster: {unknown_name('job', job, _JOBS)}")
        _require(isinstance(addresses, list), f".cluster.{job}", addresses, "a list of addresses")
        for number, address in enumerate(addresses):
            field = f".cluster.{job}[{number}]"
            parts = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
            _require(bool(parts and 0 < int(parts[2]) < 2**16), field, address, '"host:port"')
            _require(address not in seen, field, address, "an address that no other task has")
            seen.add(address)
        jobs[job] = tuple(Task(job, *numbered) for numbered in enumerate(addresses))
    return jobs


def _me(task: Any, jobs: Mapping[str, tuple[Task, ...]]) -> Task:
    _require(isinstance(task, dict), ".task", task, 'like {"type": "worker", "index": 0}')
    job, index = task.get("type"), task.get("index")
    choices = sorted({"evaluator", *(name for name in jobs if jobs[name])})
    if job not in choices:
        raise UsageError(f"TF_CONFIG.task.type: {unknown_name('job', job, choices)}")
    tasks = jobs[job] or (Task(job, 0, ""),)  # An evaluator need not be listed.
    if index is None and len(tasks) == 1:
        index = 0
    elif isinstance(index, str) and index.isdecimal():
        index = int(index)
    valid = type(index) is int and 0 <= index < len(tasks)
    _require(valid, ".task.index", index, f"a whole number from 0 to {len(tasks) - 1}")
    return tasks[index]


def _patience() -> float:
    text = os.environ.get(TIMEOUT) or _DEFAULT_TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds < math.inf:
        raise UsageError(f"{TIMEOUT}={text!r} is not valid: it must be seconds, 1 or more.")
    return seconds


def _require(holds: bool, field: str, value: Any, wanted: str) -> None:
    if not holds:
        found = "missing" if value is None else reprlib.repr(value)
        raise UsageError(f"TF_CONFIG{field} is {found}: it must be {wanted}.")
