import os
import platform
import subprocess
import sys

import pytest

from monitrain.compiler.kernels import use_fast_kernels

NAME = "TF_ENABLE_ONEDNN_OPTS"
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is chosen on x86")


@pytest.mark.parametrize(("chosen", "expected"), [(None, "1"), ("0", "0")])
def test_it_picks_onednn_unless_the_user_has_chosen(monkeypatch, chosen, expected):
    monkeypatch.delenv(NAME, raising=False)
    if chosen:
        monkeypatch.setenv(NAME, chosen)
    script = (
        "import os, sys, monitrain; monitrain.use_fast_kernels();"
        f"print(os.environ['{NAME}'], 'tensorflow' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == [expected, "False"]


def test_it_warns_when_tensorflow_is_loaded_already(monkeypatch, caplog):
    monkeypatch.delenv(NAME, raising=False)
    use_fast_kernels()
    assert "before `import tensorflow`" in caplog.text
    assert NAME not in os.environ
