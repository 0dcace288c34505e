"""The programs in programs/ give what they gave on TensorFlow 1.15."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "recorded.json").read_text())


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    results = tmp_path_factory.mktemp("programs") / "results.json"
    command = [sys.executable, "-m", "monitrain", "run", HERE / "programs", results]
    done = subprocess.run(command, cwd=HERE.parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(results.read_text()), done.stderr


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(item) for key, item in value.items()}
    if isinstance(value, list):
        return [approximately(item) for item in value]
    return pytest.approx(value, rel=1e-4, abs=1e-5) if isinstance(value, float) else value


@pytest.mark.parametrize("program", RECORDED)
def test_a_program_gives_what_it_gave_on_1_15(outcome, program):
    result = outcome[0][program]
    assert not (isinstance(result, dict) and "failed" in result), result["failed"]
    assert result == approximately(RECORDED[program])


def test_no_deprecation_is_printed(outcome):
    assert "deprecat" not in outcome[1].lower()
