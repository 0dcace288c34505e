"""`tf.contrib.opt.ScipyOptimizerInterface`, with which physics-informed networks run L-BFGS."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.optimize
import tensorflow as tf

v1 = tf.compat.v1


class ScipyOptimizerInterface:
    """Lets `scipy.optimize.minimize` train variables, which it sees as one vector.

    `equalities` are held at zero and `inequalities` at zero or more. `var_to_bounds` gives a
    variable a `(low, high)` pair. Other keywords go to SciPy.
    """

    def __init__(
        self,
        loss: Any,
        var_list: Sequence[Any] | None = None,
        equalities: Sequence[Any] | None = None,
        inequalities: Sequence[Any] | None = None,
        var_to_bounds: dict[Any, Any] | None = None,
        **optimizer_kwargs: Any,
    ) -> None:
        self.optimizer_kwargs = optimizer_kwargs
        self._vars = v1.trainable_variables() if var_list is None else list(var_list)
        self._point = _joined(self._vars)
        self._loss = (loss, self._gradient(loss))
        kinds = {"eq": equalities or (), "ineq": inequalities or ()}
        self._constraints = [(kind, x, self._gradient(x)) for kind in kinds for x in kinds[kind]]
        self._bounds = None if var_to_bounds is None else self._each_bound(var_to_bounds)
        self._new_point = v1.placeholder(self._point.dtype, self._point.shape)
        parts = tf.split(self._new_point, [var.shape.num_elements() for var in self._vars])
        self._assign = [
            var.assign(tf.cast(tf.reshape(part, var.shape), var.dtype.base_dtype))
            for var, part in zip(self._vars, parts, strict=True)
        ]

    def minimize(
        self,
        session: Any = None,
        feed_dict: dict[Any, Any] | None = None,
        fetches: Sequence[Any] | None = None,
        step_callback: Callable | None = None,
        loss_callback: Callable | None = None,
        **run_kwargs: Any,
    ) -> None:
        """Optimize, and leave the result in the variables.

        `loss_callback(*fetches)` follows each evaluation, and `step_callback(vector)` each step.
        """
        session = session or v1.get_default_session()

        def move(point: Any) -> None:
            session.run(self._assign, {self._new_point: point}, **run_kwargs)

        def evaluate(point: Any, tensors: Any) -> Any:
            move(point)
            return session.run(tensors, feed_dict)

        def loss_and_gradient(point: Any) -> tuple[Any, Any]:
            (loss, gradient), fetched = evaluate(point, (self._loss, list(fetches or ())))
            if loss_callback:
                loss_callback(*fetched)
            return loss, gradient

        constraints = [
            {
                "type": kind,
                "fun": lambda point, value=value: evaluate(point, value),
                "jac": lambda point, gradient=gradient: evaluate(point, gradient),
            }
            for kind, value, gradient in self._constraints
        ]
        result = scipy.optimize.minimize(
            loss_and_gradient,
            session.run(self._point),
            jac=True,
            bounds=self._bounds,
            constraints=constraints,
            callback=step_callback and (lambda point: step_callback(point)),
            **{"method": "L-BFGS-B", **self.optimizer_kwargs},
        )
        move(result.x)

    def _gradient(self, value: Any) -> tf.Tensor:
        return _joined(tf.gradients(value, self._vars, unconnected_gradients="zero"))

    def _each_bound(self, var_to_bounds: dict[Any, Any]) -> list[tuple[Any, Any]]:
        given = {var.ref(): pair for var, pair in var_to_bounds.items()}
        bounds: list[tuple[Any, Any]] = []
        for var in self._vars:
            pair = given.get(var.ref(), (None, None))
            low, high = (np.broadcast_to(limit, var.shape.as_list()).flat for limit in pair)
            bounds += zip(low, high, strict=True)
        return bounds


def _joined(tensors: Sequence[Any]) -> tf.Tensor:
    return tf.concat([tf.cast(tf.reshape(x, [-1]), tf.float64) for x in tensors], 0)
