"""Let Optuna choose the settings, and end early the trials that fall behind.

This needs the `optuna` extra.
"""

import optuna

import monitrain as mt
from monitrain.builtin import load_data, mlp


def main(trials=15):
    train, test = load_data("digits")
    config = mt.Config(last_step=400, eval_every_steps=50, seed=0, progress=False)

    def objective(trial):
        params = {
            "learning_rate": trial.suggest_float("learning_rate", 1e-5, 1e-1, log=True),
            "hidden": trial.suggest_int("hidden", 8, 256, log=True),
        }
        hooks = [mt.hooks.OptunaPruningHook(trial, "accuracy")]
        result = mt.Trainer(mlp, config, params=params, hooks=hooks).train(train, eval_data=test)
        return result.metrics["accuracy"]

    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
    )
    study.optimize(objective, n_trials=trials, catch=mt.DivergedError)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"Best accuracy {study.best_value:.4f} with {study.best_params}; {len(pruned)} pruned.")


if __name__ == "__main__":
    main()
