"""One grid search of one network, by monitrain and by scikeras. Linux only.

    python -m benchmarks.grid_search {keras,graph,scikeras} [--searches 6]

`keras` and `scikeras` get the same Keras function; `graph` is the same network as the built-in MLP.
Six searches make 108 fits, enough to see memory grow. scikeras 0.13 needs scikit-learn below 1.6.
"""

import argparse
import statistics
import time
from typing import Any

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV

from benchmarks.repeated_runs import growth, usage

GRID = {"model__hidden": [32, 64, 128], "model__learning_rate": [1e-3, 1e-2]}


def network(hidden: int, learning_rate: float) -> keras.Model:
    layers = [keras.layers.Dense(hidden, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input([64]), *layers])
    model.compile(keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy")
    return model


def estimator(name: str, epochs: int) -> Any:
    options = {"epochs": epochs, "batch_size": 64, "random_state": 0}
    options |= {key: values[0] for key, values in GRID.items()}
    if name == "scikeras":
        from scikeras.wrappers import KerasClassifier

        return KerasClassifier(network, verbose=0, **options)
    from monitrain.sklearn import Classifier

    return Classifier(network if name == "keras" else None, **options)


def measure(name: str, epochs: int, searches: int) -> None:
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")
    seen, times = [], []

    def accuracy(fitted: Any, x: Any, y: Any) -> float:
        seen.append(usage())
        return fitted.score(x, y)

    search = GridSearchCV(
        estimator(name, epochs), GRID, scoring=accuracy, cv=3, refit=False, error_score="raise"
    )
    for _ in range(searches):
        began = time.perf_counter()
        search.fit(x, y)
        times.append(time.perf_counter() - began)
    scores = search.cv_results_["mean_test_score"]
    print(
        f"{name}: {statistics.median(times):.1f} s a search; accuracy {scores.max():.3f} at best, "
        f"{scores.mean():.3f} on average; over {len(seen)} fits, {growth(seen)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["keras", "graph", "scikeras"])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--searches", type=int, default=1)
    measure(**vars(parser.parse_args()))
