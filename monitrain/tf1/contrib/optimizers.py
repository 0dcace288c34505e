"""The update rules of `tf.contrib.opt`. Each works on reference and on resource variables."""

from typing import Any

import tensorflow as tf

v1 = tf.compat.v1
Optimizer: Any = v1.train.Optimizer
Adam: Any = v1.train.AdamOptimizer
Momentum: Any = v1.train.MomentumOptimizer


class _AdamVariant(Adam):
    """Adam's slots, with one rule for the sparse gradients of both kinds of variable."""

    def _apply_sparse(self, grad: Any, var: Any) -> Any:
        return self._resource_apply_sparse(grad.values, var, grad.indices)

    def _settings(self, var: Any) -> list[tf.Tensor]:
        """The rate, corrected for the moments' bias, both decays, and epsilon."""
        power1, power2 = self._get_beta_accumulators()
        given = (self._lr_t, self._beta1_t, self._beta2_t, self._epsilon_t, power1, power2)
        rate, *others, power1, power2 = (tf.cast(x, var.dtype.base_dtype) for x in given)
        return [rate * tf.sqrt(1 - power2) / (1 - power1), *others]


class LazyAdamOptimizer(_AdamVariant):
    """Adam that leaves a row and its moments alone unless a sparse gradient has that row."""

    def _resource_apply_sparse(self, grad: Any, var: Any, indices: Any) -> Any:
        rate, beta1, beta2, epsilon = self._settings(var)
        m, v = self.get_slot(var, "m"), self.get_slot(var, "v")
        mean = beta1 * tf.gather(m, indices) + (1 - beta1) * grad
        square = beta2 * tf.gather(v, indices) + (1 - beta2) * tf.square(grad)
        return tf.group(
            v1.scatter_update(m, indices, mean),
            v1.scatter_update(v, indices, square),
            v1.scatter_sub(var, indices, rate * mean / (tf.sqrt(square) + epsilon)),
        )


class NadamOptimizer(_AdamVariant):
    """Adam with Nesterov's momentum."""

    def _apply_dense(self, grad: Any, var: Any) -> Any:
        rate, beta1, beta2, epsilon = self._settings(var)
        m, v = self.get_slot(var, "m"), self.get_slot(var, "v")
        mean = v1.assign(m, beta1 * m + (1 - beta1) * grad)
        square = v1.assign(v, beta2 * v + (1 - beta2) * tf.square(grad))
        ahead = beta1 * mean + (1 - beta1) * grad
        return tf.group(v1.assign_sub(var, rate * ahead / (tf.sqrt(square) + epsilon)))

    _resource_apply_dense = _apply_dense

    def _resource_apply_sparse(self, grad: Any, var: Any, indices: Any) -> Any:
        rate, beta1, beta2, epsilon = self._settings(var)

        def average(slot: str, decay: Any, rows: Any) -> tf.Tensor:
            moment = self.get_slot(var, slot)
            with tf.control_dependencies([v1.assign(moment, moment * decay)]):
                updated = v1.scatter_add(moment, indices, (1 - decay) * rows)
            return tf.gather(tf.convert_to_tensor(updated), indices)

        ahead = beta1 * average("m", beta1, grad) + (1 - beta1) * grad
        scale = tf.sqrt(average("v", beta2, tf.square(grad))) + epsilon
        return tf.group(v1.scatter_sub(var, indices, rate * ahead / scale))


class DecoupledWeightDecayExtension:
    """Goes before an optimizer among a class's bases, and shrinks variables before each update."""

    def __init__(self, weight_decay: Any, **kwargs: Any) -> None:
        self._weight_decay = weight_decay
        self._decayed: set[Any] = set()
        super().__init__(**kwargs)

    def minimize(self, *args: Any, decay_var_list: Any = None, **kwargs: Any) -> Any:
        """Decays every variable, as 1.15 did. Only `apply_gradients` heeds `decay_var_list`."""
        return super().minimize(*args, **kwargs)  # type: ignore[misc]

    def apply_gradients(
        self,
        grads_and_vars: Any,
        global_step: Any = None,
        name: str | None = None,
        decay_var_list: Any = None,
    ) -> Any:
        self._decayed = {variable.ref() for variable in decay_var_list or ()}
        return super().apply_gradients(grads_and_vars, global_step, name)  # type: ignore[misc]

    def _apply_dense(self, grad: Any, var: Any) -> Any:
        with self._after_decay(grad, var):
            return super()._apply_dense(grad, var)  # type: ignore[misc]

    def _resource_apply_dense(self, grad: Any, var: Any) -> Any:
        with self._after_decay(grad, var):
            return super()._resource_apply_dense(grad, var)  # type: ignore[misc]

    def _apply_sparse(self, grad: Any, var: Any) -> Any:
        with self._after_decay(grad.values, var, grad.indices):
            return super()._apply_sparse(grad, var)  # type: ignore[misc]

    def _resource_apply_sparse(self, grad: Any, var: Any, indices: Any) -> Any:
        with self._after_decay(grad, var, indices):
            return super()._resource_apply_sparse(grad, var, indices)  # type: ignore[misc]

    def _after_decay(self, grad: Any, var: Any, rows: Any = None) -> Any:
        if self._decayed and var.ref() not in self._decayed:
            return tf.control_dependencies([])
        given = self._weight_decay
        with tf.control_dependencies([grad]):  # The gradient must see the variable undecayed.
            decay = tf.identity(tf.cast(given() if callable(given) else given, grad.dtype))
        if rows is None:
            return tf.control_dependencies([v1.assign_sub(var, decay * var)])
        return tf.control_dependencies([v1.scatter_sub(var, rows, decay * tf.gather(var, rows))])


def extend_with_decoupled_weight_decay(base_optimizer: type) -> type:
    """`base_optimizer` with a first argument, `weight_decay`."""

    class OptimizerWithDecoupledWeightDecay(DecoupledWeightDecayExtension, base_optimizer):
        def __init__(self, weight_decay: Any, *args: Any, **kwargs: Any) -> None:
            self._weight_decay, self._decayed = weight_decay, set()
            base_optimizer.__init__(self, *args, **kwargs)  # type: ignore[misc]

    return OptimizerWithDecoupledWeightDecay


class AdamWOptimizer(DecoupledWeightDecayExtension, Adam):
    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "AdamW",
    ) -> None:
        rates = {"learning_rate": learning_rate, "beta1": beta1, "beta2": beta2}
        super().__init__(weight_decay, **rates, epsilon=epsilon, use_locking=use_locking, name=name)


class MomentumWOptimizer(DecoupledWeightDecayExtension, Momentum):
    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any,
        momentum: Any,
        use_locking: bool = False,
        name: str = "MomentumW",
        use_nesterov: bool = False,
    ) -> None:
        rates = {"learning_rate": learning_rate, "momentum": momentum, "use_nesterov": use_nesterov}
        super().__init__(weight_decay, **rates, use_locking=use_locking, name=name)


class _Wrapper(Optimizer):
    """An optimizer that leaves gradients and slots to another."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(False, optimizer.get_name())
        self._optimizer = optimizer

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> list[str]:
        return self._optimizer.get_slot_names()

    def variables(self) -> list[Any]:
        return self._optimizer.variables()


class MovingAverageOptimizer(_Wrapper):
    """Keeps a moving average of each variable that `opt` trains."""

    def __init__(
        self,
        opt: Any,
        average_decay: float = 0.9999,
        num_updates: Any = None,
        sequential_update: bool = True,
    ) -> None:
        super().__init__(opt)
        self._ema = v1.train.ExponentialMovingAverage(average_decay, num_updates)
        self._sequential = sequential_update
        self._swapped: dict[str, Any] = {}

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: Any = None
    ) -> Any:
        pairs = list(grads_and_vars)
        update = self._optimizer.apply_gradients(pairs, global_step, name)
        trained = [variable for gradient, variable in pairs if gradient is not None]
        with tf.control_dependencies([update] if self._sequential else []):
            averaging = self._ema.apply(trained)
        for variable in trained:
            average = self._ema.average(variable)
            self._swapped.update({variable.op.name: average, average.op.name: variable})
        return tf.group(update, averaging, name="train_with_avg")

    def swapping_saver(
        self, var_list: Any = None, name: str = "swapping_saver", **kwargs: Any
    ) -> Any:
        """A saver that stores each average under its variable's name, and the other way round."""
        if not self._swapped:
            raise RuntimeError("Call minimize or apply_gradients before swapping_saver.")
        if not isinstance(var_list, dict):
            var_list = {
                variable.op.name: variable for variable in var_list or v1.global_variables()
            }
        swapped = {key: self._swapped.get(x.op.name, x) for key, x in var_list.items()}
        return v1.train.Saver(swapped, name=name, **kwargs)


class _Clipping(_Wrapper):
    def __init__(self, optimizer: Any, clip_norm: Any) -> None:
        super().__init__(optimizer)
        self._clip_norm = clip_norm

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: Any = None
    ) -> Any:
        gradients, variables = zip(*grads_and_vars, strict=True)
        clipped, _ = tf.clip_by_global_norm(gradients, self._clip_norm)
        pairs = list(zip(clipped, variables, strict=True))
        return self._optimizer.apply_gradients(pairs, global_step, name)


def clip_gradients_by_norm(optimizer: Any, clip_norm: Any) -> Any:
    """`optimizer`, with its gradients scaled down together to a norm of at most `clip_norm`."""
    return _Clipping(optimizer, clip_norm)
