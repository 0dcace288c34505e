import sys

import optuna
import pytest

import monitrain as mt
from monitrain.hooks.pruning import OptunaPruningHook
from tests.support import blobs, classifier, config


def searched(pruner, rates):
    def objective(trial):
        trainer = mt.Trainer(
            classifier,
            config(last_step=30, eval_every_steps=10),
            params={"learning_rate": rates[trial.number]},
            hooks=[OptunaPruningHook(trial, "accuracy")],
        )
        return trainer.train(blobs(), blobs(seed=1)).metrics["accuracy"]

    study = optuna.create_study(direction="maximize", pruner=pruner)
    study.optimize(objective, n_trials=len(rates))
    return study.trials


def test_a_trial_that_falls_behind_is_pruned():
    good, bad = searched(optuna.pruners.MedianPruner(n_startup_trials=1), [0.05, 1e-6])
    assert list(good.intermediate_values) == [10, 20, 30]
    assert good.value == good.intermediate_values[30]
    assert bad.state.name == "PRUNED" and list(bad.intermediate_values) == [10]


def test_a_trial_that_has_finished_is_not():
    (trial,) = searched(optuna.pruners.ThresholdPruner(lower=2, n_warmup_steps=30), [0.05])
    assert trial.state.name == "COMPLETE"


def test_without_optuna(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(mt.MonitrainError, match=r"\.\[optuna\]"):
        OptunaPruningHook(None)
