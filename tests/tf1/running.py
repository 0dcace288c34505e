"""Runs the real command on files that a test writes."""

import os
import subprocess
import sys
import textwrap

from tests.support import ROOT


def write(directory, files):
    for name, code in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(textwrap.dedent(code).lstrip("\n"))


def python(directory, *arguments, stdin=""):
    """What a test puts in site-packages/ counts as installed."""
    paths = os.pathsep.join([str(ROOT), str(directory / "site-packages")])
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=directory,
        env={**os.environ, "PYTHONPATH": paths},
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
    )


def run(directory, *arguments, stdin=""):
    return python(directory, "-m", "monitrain", "run", *arguments, stdin=stdin)
