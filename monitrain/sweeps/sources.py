"""The user's source files that a trial has loaded, and whether they are still the same.

Which files those are shows only as the trial runs, since code may import by a computed name.
"""

import functools
import hashlib
import os
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monitrain.records import write_versioned
from monitrain.sweeps.fingerprint import REFLECTION, Fingerprint, is_installed

RECORD = "sources.json"
_GENERATED = "__autograph_generated_file"  # Temporary, and made from code that counts already.


class Sources:
    """How the sweep's own process sees the user's files.

    Args:
        roots: Where modules are looked for. Files are named from there, so that a project that is
            copied or moved is judged by its own files.
        flags: A digest of each absl flag's value.
    """

    def __init__(self, roots: Sequence[str], flags: Mapping[str, str]) -> None:
        self._roots, self._flags = roots, flags
        self._environment = {name: Fingerprint(text).digest for name, text in os.environ.items()}
        self._digests: dict[str, str | None] = {}

    def unchanged(self, record: Mapping[str, Any]) -> bool:
        """Whether each file in a trial's record would be loaded as it was then."""
        files = record.get("files")
        return isinstance(files, dict) and all(self._digest(n) == files[n] for n in files)

    def record(self, trial: Path, earlier: Mapping[str, Any]) -> None:
        """From now on, note each file before its code runs, so that no checkpoint comes first."""
        files, lock = dict(earlier.get("files", {})), threading.RLock()
        write_versioned(trial / RECORD, {"files": files})

        @functools.cache
        def note(file: str) -> None:
            if os.path.isfile(file) and not is_installed(file) and _GENERATED not in file:
                path = Path(os.path.abspath(file))
                # A script's trial sees the user's files through links in its own directory.
                name = self._name(str(path.resolve() if trial.resolve() in path.parents else path))
                with lock:
                    files.setdefault(name, self._digest(name))
                    write_versioned(trial / RECORD, {"files": files})

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "exec":  # Imports, runpy and loaders of a path all end here.
                note(getattr(arguments[0], "co_filename", ""))
            elif event == "import" and arguments[1]:  # A compiled extension.
                note(arguments[1])

        self._digests = {}
        sys.addaudithook(audit)

    def _name(self, file: str) -> str:
        names = [os.path.relpath(file, r) for r in self._roots if Path(file).is_relative_to(r)]
        return min((name for name in names if self._find(name) == file), key=len, default=file)

    def _find(self, name: str) -> str | None:
        return next(filter(os.path.isfile, (os.path.join(r, name) for r in self._roots)), None)

    def _digest(self, name: str) -> str | None:
        """Of a file's bytes, and of the flags and environment variables that it mentions."""
        if name not in self._digests and (file := self._find(name)):
            content = Path(file).read_bytes()
            words = set(re.findall(r"\w+", content.decode("latin-1")))
            if "FLAGS" in words and words & REFLECTION:  # It may read any flag.
                words |= {*self._flags}
            spaces = [self._flags, self._environment if words & {"environ", "getenv"} else {}]
            values = [(word, space[word]) for space in spaces for word in sorted(words & {*space})]
            self._digests[name] = hashlib.sha256(content + repr(values).encode()).hexdigest()
        return self._digests.get(name)
