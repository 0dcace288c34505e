"""Runs enabled_cases.py in a process of its own, since `enable` cannot be undone."""

import json
import re
from pathlib import Path

import pytest

from tests.tf1.running import python, write

CASES = Path(__file__).with_name("enabled_cases.py")


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    directory = tmp_path_factory.mktemp("enabled")
    write(directory, {"site-packages/modern.py": "import tensorflow as tf"})
    done = python(directory, CASES)
    assert done.returncode == 0, done.stderr
    return json.loads((directory / "failures.json").read_text())


@pytest.mark.parametrize("case", re.findall(r"^def case_(\w+)", CASES.read_text(), re.M))
def test_once_enabled(failures, case):
    assert not failures[case], failures[case]


@pytest.mark.keras_3
def test_enabling_after_keras_3_has_loaded_says_to_restart(tmp_path):
    code = "import tensorflow as tf, monitrain as mt; tf.keras.Model; mt.tf1.enable()"
    assert "Restart Python" in python(tmp_path, "-c", code).stderr
