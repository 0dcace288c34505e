import csv

import pytest

from monitrain.cli.app import run

MODEL = """
from tests.support import blobs, classifier

def build(layers: tuple[int, ...], seed: int, learning_rate: float = 0.05):
    return classifier(learning_rate, hidden=sum(layers))

def load(count: int = 100):
    return blobs(count), blobs(50, seed=1)
"""


@pytest.fixture
def sources(tmp_path):
    (file := tmp_path / "swept-model.py").write_text(MODEL)
    return [f"--model={file}:build", f"--data={file}:load"]


def test_a_sweep_with_a_failure_then_its_best_trial(sources, tmp_path, capsys):
    command = ["sweep", *sources, f"--run_dir={tmp_path}/s", "--last_step=5", "--jobs=2"]
    command += ["--metric=accuracy", "--grid=layers=[2,3],[4]"]
    assert run([*command, "--grid=learning_rate=0.1,1e38"]) == 1
    out, err = capsys.readouterr()
    assert "2 of 4 trials failed" in err and "[2, 3]" in out
    with open(tmp_path / "s/results.csv") as file:
        best = next(csv.DictReader(file))

    assert run([*command, "--grid=learning_rate=0.1"]) == 0
    assert "2 finished earlier" in capsys.readouterr().err
    assert run(["evaluate", *sources, f"--run_dir={tmp_path}/s/{best['directory']}"]) == 0
    assert f"{float(best['loss']):.4g}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--jobs=1", "Say what to try"),
        ("--grid=seed", "a name and its values"),
        ("--grid=layer=1", "Did you mean 'layers'"),
        ("--grid=learning_rate=1,x", "it takes NUMBER"),
    ],
)
def test_mistakes(sources, capsys, flag, message):
    assert run(["sweep", *sources, "--layers=1", flag]) == 1
    assert message in capsys.readouterr().err
