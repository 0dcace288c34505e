import pathlib
import runpy

import numpy as np

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "nan_hunting.py"


def test_the_example_finds_the_square_root_and_the_batch(tmp_path, capsys):
    runpy.run_path(str(EXAMPLE))["main"](str(tmp_path))
    lines = EXAMPLE.read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "tf.sqrt" in text)
    assert f"in the gradient of Sqrt (Sqrt) at nan_hunting.py:{line}:" in capsys.readouterr().out
    (saved,) = tmp_path.glob("diverged-step-*.npz")
    assert not np.load(saved)["x:0"].any(axis=1).all()
