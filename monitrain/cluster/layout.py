"""Reads `TF_CONFIG`: who is in the cluster, and which of them this process is."""

import contextlib
import dataclasses
import difflib
import json
import math
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from monitrain.errors import UsageError, unknown_name

_JOBS = ("chief", "master", "worker", "ps", "evaluator")  # "master" is the chief's older name.
_ADDRESS = re.compile(r"(?:grpc://)?(?P<host>\[[\w:.%]+\]|[\w.-]+):(?P<port>[0-9]{1,5})")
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
    cluster, task = config.get("cluster") or {}, config.get("task") or None
    if "cluster" not in config and (typos := difflib.get_close_matches("cluster", config, 1, 0.8)):
        raise UsageError(f"TF_CONFIG.cluster is missing. Is {typos[0]!r} a typo for it?")
    _require(isinstance(cluster, dict), ".cluster", cluster, 'like {"worker": ["host:2222"]}')
    listed = {job: _addresses(job, addresses) for job, addresses in cluster.items()}
    if _is_alone(listed, task):
        return None
    jobs = _jobs(listed)
    protocol = config.get("rpc_layer") or "grpc"
    _require(protocol == "grpc", ".rpc_layer", protocol, '"grpc"')
    chiefs = jobs["chief"] + jobs["master"]
    _require(len(chiefs) <= 1, ".cluster.chief", [c.address for c in chiefs], "one address")
    trainers = chiefs + jobs["worker"]
    _require(bool(trainers), ".cluster", cluster or None, 'a cluster with a "chief" or "worker"')
    layout = Layout(_me(task, jobs), trainers, jobs["ps"], _patience())
    return None if layout.tasks == (layout.me,) else layout


def _addresses(job: str, given: Any) -> list[Any]:
    """A job's addresses in order. TensorFlow takes a list, or an object keyed by index."""
    if isinstance(given, dict):
        by_index = {_index(key): address for key, address in given.items()}
        # With gaps, tasks could disagree on who the chief is and on how to share the data.
        complete = by_index.keys() == set(range(len(given)))
        _require(complete, f".cluster.{job}", given, "keyed by every index from 0 on")
        return [by_index[index] for index in range(len(given))]
    _require(isinstance(given, list), f".cluster.{job}", given, "a list of addresses")
    return given


def _is_alone(listed: Mapping[str, list[Any]], task: Any) -> bool:
    """Whether this process is the only task, as launchers describe a job on one machine."""
    jobs = [job for job, addresses in listed.items() for _ in addresses]
    own_job, index = (task.get("type"), task.get("index")) if isinstance(task, dict) else (None, 0)
    if {"ps", "evaluator"} & {*jobs, str(own_job)} or len(jobs) > 1:
        return False
    return not jobs or (own_job in (None, *jobs) and _index(index) in (None, 0))


def _jobs(listed: Mapping[str, list[Any]]) -> dict[str, tuple[Task, ...]]:
    jobs: dict[str, tuple[Task, ...]] = dict.fromkeys(_JOBS, ())
    seen = set()
    for job, addresses in listed.items():
        if job not in _JOBS:
            if addresses and difflib.get_close_matches(job.lower(), _JOBS):
                raise UsageError(f"TF_CONFIG.cluster: {unknown_name('job', job, _JOBS)}")
            continue  # Another program's, such as a data service.
        for number, address in enumerate(addresses):
            field = f".cluster.{job}[{number}]"
            parts = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
            _require(bool(parts and 0 < int(parts["port"]) < 2**16), field, address, '"host:port"')
            assert parts
            plain = f"{parts['host']}:{parts['port']}"
            _require(plain not in seen, field, address, "an address that no other task has")
            seen.add(plain)
            jobs[job] += (Task(job, number, plain),)
    return jobs


def _me(task: Any, jobs: Mapping[str, tuple[Task, ...]]) -> Task:
    _require(isinstance(task, dict), ".task", task, 'like {"type": "worker", "index": 0}')
    job, given = task.get("type"), task.get("index")
    choices = sorted({"evaluator", *(name for name in jobs if jobs[name])})
    if job not in choices:
        raise UsageError(f"TF_CONFIG.task.type: {unknown_name('job', job, choices)}")
    tasks = jobs[job] or (Task(job, 0, ""),)  # An evaluator need not be listed.
    index = 0 if given is None and len(tasks) == 1 else _index(given)
    valid = index in range(len(tasks))
    _require(valid, ".task.index", given, f"a whole number from 0 to {len(tasks) - 1}")
    return tasks[index]


def _index(given: Any) -> Any:
    """A whole number written as 1, 1.0 or "1"; anything else as it is."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if float(given) == int(given):
            return int(given)
    return given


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
