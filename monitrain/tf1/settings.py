"""What `enable` was asked for, kept in the environment so that child processes share it."""

import dataclasses
import json
import os
import sys
from pathlib import Path

_VARIABLE = "MONITRAIN_TF1"
_STARTUP = str(Path(__file__).with_name("startup"))


@dataclasses.dataclass
class Settings:
    libraries: list[str] = dataclasses.field(default_factory=list)
    check_feeds: str = "error"
    fast: bool = True
    mixed_precision: bool = False


def read() -> Settings:
    stored = json.loads(os.environ.get(_VARIABLE, "{}"))
    stored.pop("prefix", None)
    return Settings(**stored)


def write(settings: Settings) -> None:
    """Store `settings`, and have each Python started from here run startup/sitecustomize.py."""
    os.environ[_VARIABLE] = json.dumps({**dataclasses.asdict(settings), "prefix": sys.prefix})
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if _STARTUP not in paths:
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])
        )
