import json
import pathlib
import re

import pytest

LINE = "--model=line.py:build --data=line.py:load --seed=0 --log_every_steps=1"


def test_runs_are_compared_by_what_differs_and_by_their_metrics(cli):
    pytest.importorskip("matplotlib")
    cli(f"train {LINE} --run_dir=a --last_step=4")
    cli(f"train {LINE} --run_dir=b --last_step=4 --rate=9 --size=12")
    pathlib.Path("line.py").write_text("raise SystemExit('inspect runs no code')")
    report = json.loads(cli("inspect a b --json").out)
    assert sorted(report["differing"]) == ["rate", "size"]
    diverging = report["runs"]["b"]
    losses = diverging["history"]["train/loss"]
    assert diverging["final"]["train/loss"] == losses[-1]
    assert diverging["best"]["train/loss"] == min(losses, key=lambda point: point[1]) != losses[-1]

    out = cli("inspect a b --plot=both.svg").out
    assert re.search(r"^rate +0.1 +9.0$", out, re.M)
    assert re.search(r"(?s)Best.*train/loss +\S+ at \d +\S+ at \d", out)
    assert pathlib.Path("both.svg").stat().st_size
    assert "settings are the same" in cli("inspect a a/model.ckpt-4").out
    assert "absent" in cli("inspect a absent", 1).err
