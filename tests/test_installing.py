import re
import shlex
import tomllib

from tests.support import ROOT

COME_WITH_TENSORFLOW = {"tensorflow", "keras", "absl-py", "numpy"}


def test_the_command_for_an_existing_tensorflow_names_every_other_dependency():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    others = [d for d in declared if re.match(r"[\w-]+", d)[0] not in COME_WITH_TENSORFLOW]
    page = (ROOT / "docs/installing.md").read_text()
    (command,) = re.findall(r"^pip install --no-deps \. && pip install (.*)", page, re.M)
    assert sorted(shlex.split(command)) == sorted(others)
