import re
import runpy
import subprocess
import sys

import pytest

import monitrain as mt
from tests.support import ROOT, same_bits


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.\d+", text)]


def test_the_old_style_script_trains_and_resumes(tmp_path):
    def run(steps):
        script = [sys.executable, ROOT / "examples" / "one_line.py"]
        flags = [f"--train_dir={tmp_path}", f"--steps={steps}"]
        return subprocess.run(script + flags, capture_output=True, text=True, check=True).stdout

    assert "over 200 steps" in run(200)
    resumed = run(300)
    assert "over 100 steps" in resumed
    assert numbers(resumed)[-1] > 0.9


def test_the_four_feed_errors_name_their_owners(capsys):
    example("feed_errors")["main"]()
    reports = capsys.readouterr().out.split("# ")[1:]
    expected = [
        ["MissingFeedError", "x:0", "rate:0", "Fetches #1", "Fetches #2", "feed_errors.py:"],
        ["FeedConflictError", "your run() call", "FeedHook"],
        ["FeedConflictError", "FeedHook #1", "FeedHook #2"],
        ["MissingFeedError", "SummarySaverHook (added because checkpoint_dir is set)"],
    ]
    for report, parts in zip(reports, expected, strict=True):
        assert all(part in report for part in parts), report


def test_the_research_hook_stops_a_trained_model(tmp_path, capsys):
    example("research_hook")["main"](tmp_path)
    shown = capsys.readouterr().out
    assert "the gradient vanished" in shown
    assert numbers(shown)[-1] > 0.95


def test_the_gan_finds_the_distribution(capsys):
    example("gan")["main"]()
    assert numbers(capsys.readouterr().out)[-2:] == pytest.approx([2.0, 0.5], abs=0.3)


def test_the_rnn_uses_its_carried_state(capsys):
    example("stateful_rnn")["main"]()
    loss, stateless = numbers(capsys.readouterr().out)
    assert loss < stateless / 5


@pytest.mark.parametrize("name", ["gan", "stateful_rnn"])
def test_these_resume_exactly(tmp_path, name):
    module = example(name)
    data = module["pieces"]() if "pieces" in module else {"real": [[n / 99] for n in range(100)]}

    def train(directory, *last_steps):
        for last_step in last_steps:
            config = mt.Config(run_dir=directory, last_step=last_step, seed=0, progress=False)
            trainer = mt.Trainer(module["build"], config)
            trainer.train(data)
        return trainer.variables()

    assert same_bits(train(tmp_path, 7, 20), train(None, 20))


def test_fine_tuning_trains_only_the_new_head(tmp_path, capsys):
    example("fine_tune")["main"](tmp_path)
    assert numbers(capsys.readouterr().out)[-1] > 0.9
    before, after = (
        dict(mt.checkpoints.read_variables(mt.checkpoints.find_checkpoint(tmp_path / run).prefix))
        for run in ("ten_classes", "two_classes")
    )
    assert (before["hidden1/kernel"] == after["hidden1/kernel"]).all()
    assert after["output/kernel"].shape == (128, 2)
