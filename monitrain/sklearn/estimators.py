"""`Classifier` and `Regressor`."""

import numbers
import pickle
from collections.abc import Callable
from typing import Any, Self

import cloudpickle
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from monitrain.builtin.models import mlp
from monitrain.cluster import read_layout
from monitrain.config import Config
from monitrain.errors import UsageError
from monitrain.sklearn.models import build_classifier, build_regressor, regression_mlp
from monitrain.sklearn.network import NetworkHook
from monitrain.trainer import Trainer

_PREFIX = "model__"


class _Estimator(BaseEstimator):
    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        *,
        epochs: int = 100,
        batch_size: int = 64,
        random_state: Any = None,
        **model__params: Any,
    ) -> None:
        self.model = model
        self.epochs = epochs
        self.batch_size = batch_size
        self.random_state = random_state
        for name, value in model__params.items():
            if not name.startswith(_PREFIX):
                raise TypeError(
                    f"{type(self).__name__} has no parameter {name!r}. It takes model, epochs, "
                    f"batch_size and random_state; for the model's own, write {_PREFIX}{name}."
                )
            setattr(self, name, value)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return super().get_params(deep) | _for_model(self.__dict__)

    def set_params(self, **params: Any) -> Self:
        routed = _for_model(params)
        super().set_params(**{name: params[name] for name in params if name not in routed})
        self.__dict__.update(routed)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_network")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        # `pickle` saves a function by its name, which a lambda or a notebook's function lacks.
        state = dict(super().__getstate__())
        functions = {name: state.pop(name) for name in ("model", *_for_model(state))}
        return state | {"model": cloudpickle.dumps(functions)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | pickle.loads(state["model"]))

    def _begin_fit(self, X: Any, y: Any, **checks: bool) -> tuple[np.ndarray, np.ndarray]:
        self.__dict__.pop("_network", None)  # A failed fit must not pair it with new classes.
        return validate_data(self, X, y, allow_nd=True, **checks)

    def _train(
        self, build: Callable[..., Any], default: Callable[..., Any], X: np.ndarray, y: np.ndarray
    ) -> None:
        if read_layout():
            raise UsageError(
                "TF_CONFIG puts this process in a cluster, but an estimator fits in one process. "
                "Unset TF_CONFIG, or train with mt.Trainer."
            )
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        config = Config(epochs=self.epochs, batch_size=self.batch_size, seed=seed, progress=False)
        params = {k.removeprefix(_PREFIX): v for k, v in _for_model(self.__dict__).items()}
        model, y = build(default if self.model is None else self.model, params, config.seed, X, y)
        hook = NetworkHook()
        self.history_ = Trainer(model, config, hooks=[hook]).train({"x": X, "y": y}).history
        self._network, self._rows_at_once = hook.network, config.batch_size

    def _outputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, allow_nd=True, reset=False)
        return self._network.predict(X, self._rows_at_once)


class Classifier(ClassifierMixin, _Estimator):
    """A classifier whose every `fit` trains a new model in a graph of its own.

    Args:
        model: A build function with an output "probabilities" or "logits", or a function that
            makes a Keras model. It may name `input_shape` and `num_classes`. None is an MLP that
            takes `hidden`, `learning_rate` and `dropout`.
        epochs: Passes over the data.
        batch_size: Examples in a batch.
        random_state: Seeds the weights, random ops and shuffling.
        **model__params: `model__hidden=64` calls `model` with `hidden=64`.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba`.
        history_: `(step, value)` pairs by name, such as "train/loss".
    """

    def fit(self, X: Any, y: Any) -> Self:
        X, y = self._begin_fit(X, y)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise UsageError(f"y has one class, {y.item(0)!r}. A classifier needs two or more.")
        self._train(build_classifier, mlp, X, labels)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, with a row for each example."""
        scores = self._outputs(X)
        if not (scores >= 0).all():
            raise UsageError(
                f"The model gave {scores.min()} as a probability. If it outputs logits, name the "
                'output "logits", or give a Keras model a loss with from_logits=True.'
            )
        return scores / scores.sum(axis=1, keepdims=True)  # One sigmoid a class sums to anything.

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self._outputs(X).argmax(axis=1)
        return self.classes_[likeliest]


class Regressor(RegressorMixin, _Estimator):
    """A regressor, of one target or several, whose every `fit` trains a new model.

    It takes the arguments of `Classifier`. `model` may name `input_shape` and `num_outputs`, and
    has one output, or one named "predictions".
    """

    def fit(self, X: Any, y: Any) -> Self:
        X, y = self._begin_fit(X, y, multi_output=True)
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        self._target_shape = y.shape[1:]
        self._train(build_regressor, regression_mlp, X, y)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predictions laid out as `y` was."""
        return self._outputs(X).astype(np.float64).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _for_model(params: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name.startswith(_PREFIX)}
