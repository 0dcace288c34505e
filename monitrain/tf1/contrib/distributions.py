"""The distributions that autoencoders and policies use, beyond those of `tf.distributions`."""

import math
from typing import Any

import tensorflow as tf

from monitrain.tf1.contrib.rnn.parts import size_of

v1 = tf.compat.v1
Distribution: Any = v1.distributions.Distribution


class MultivariateNormalDiag(Distribution):
    """Independent normals along the last axis, taken as one event."""

    def __init__(
        self,
        loc: Any = None,
        scale_diag: Any = None,
        scale_identity_multiplier: Any = None,
        validate_args: bool = False,
        allow_nan_stats: bool = True,
        name: str = "MultivariateNormalDiag",
    ) -> None:
        if loc is None and scale_diag is None:
            raise ValueError("Give loc or scale_diag, so that the size of an event is known.")
        zeros = tf.zeros_like(scale_diag if loc is None else loc)
        self.loc = zeros if loc is None else tf.convert_to_tensor(loc)
        scale = zeros if scale_diag is None else zeros + scale_diag
        if scale_identity_multiplier is not None:
            scale += tf.convert_to_tensor(scale_identity_multiplier, zeros.dtype)[..., None]
        elif scale_diag is None:
            scale += 1
        self.scale = tf.linalg.LinearOperatorDiag(scale)
        self._normal = v1.distributions.Normal(self.loc, tf.abs(scale), validate_args)
        kind = v1.distributions.FULLY_REPARAMETERIZED
        super().__init__(zeros.dtype, kind, validate_args, allow_nan_stats, name=name)

    def _batch_shape(self) -> tf.TensorShape:
        return self._normal.batch_shape[:-1]

    def _batch_shape_tensor(self) -> tf.Tensor:
        return self._normal.batch_shape_tensor()[:-1]

    def _event_shape(self) -> tf.TensorShape:
        return self._normal.batch_shape[-1:]

    def _event_shape_tensor(self) -> tf.Tensor:
        return self._normal.batch_shape_tensor()[-1:]

    def _sample_n(self, n: Any, seed: int | None = None) -> tf.Tensor:
        return self._normal.sample(n, seed)

    def _log_prob(self, value: Any) -> tf.Tensor:
        return tf.reduce_sum(self._normal.log_prob(value), -1)

    def _entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self._normal.entropy(), -1)

    def _mean(self) -> tf.Tensor:
        return self._normal.mean()

    def _mode(self) -> tf.Tensor:
        return self._normal.mean()

    def _stddev(self) -> tf.Tensor:
        return self._normal.stddev()

    def _covariance(self) -> tf.Tensor:
        return tf.linalg.diag(self._normal.variance())


class _OverClasses(Distribution):
    """A distribution whose event has an entry for each class."""

    def __init__(self, logits: Any, probs: Any, dtype: Any, *args: Any, name: str) -> None:
        self._classes = v1.distributions.Categorical(logits, probs)
        self.logits, self.probs = self._classes.logits, self._classes.probs
        self.event_size = self._classes.event_size
        super().__init__(dtype or self.logits.dtype, *args, name=name)

    def _batch_shape(self) -> tf.TensorShape:
        return self.logits.shape[:-1]

    def _batch_shape_tensor(self) -> tf.Tensor:
        return tf.shape(self.logits)[:-1]

    def _event_shape(self) -> tf.TensorShape:
        return self.logits.shape[-1:]

    def _event_shape_tensor(self) -> tf.Tensor:
        return tf.shape(self.logits)[-1:]


class OneHotCategorical(_OverClasses):
    def __init__(
        self,
        logits: Any = None,
        probs: Any = None,
        dtype: Any = tf.int32,
        validate_args: bool = False,
        allow_nan_stats: bool = True,
        name: str = "OneHotCategorical",
    ) -> None:
        kind = v1.distributions.NOT_REPARAMETERIZED
        super().__init__(logits, probs, dtype, kind, validate_args, allow_nan_stats, name=name)

    def _sample_n(self, n: Any, seed: int | None = None) -> tf.Tensor:
        return tf.one_hot(self._classes.sample(n, seed), self.event_size, dtype=self.dtype)

    def _log_prob(self, value: Any) -> tf.Tensor:
        chosen = tf.cast(value, self.logits.dtype)
        return tf.reduce_sum(tf.math.multiply_no_nan(tf.nn.log_softmax(self.logits), chosen), -1)

    def _entropy(self) -> tf.Tensor:
        return self._classes.entropy()

    def _mode(self) -> tf.Tensor:
        return tf.one_hot(self._classes.mode(), self.event_size, dtype=self.dtype)


class RelaxedOneHotCategorical(_OverClasses):
    """The Gumbel-softmax, or Concrete, distribution (arXiv:1611.00712)."""

    def __init__(
        self,
        temperature: Any,
        logits: Any = None,
        probs: Any = None,
        dtype: Any = None,
        validate_args: bool = False,
        allow_nan_stats: bool = True,
        name: str = "RelaxedOneHotCategorical",
    ) -> None:
        kind = v1.distributions.FULLY_REPARAMETERIZED
        super().__init__(logits, probs, dtype, kind, validate_args, allow_nan_stats, name=name)
        self.temperature = tf.convert_to_tensor(temperature, self.dtype)

    def _sample_n(self, n: Any, seed: int | None = None) -> tf.Tensor:
        shape = tf.concat([[n], tf.shape(self.logits)], 0)
        uniform = tf.random.uniform(shape, math.exp(-80), 1, self.dtype, seed)
        noisy = self.logits - tf.math.log(-tf.math.log(uniform))
        return tf.nn.softmax(noisy / self.temperature[..., None])

    def _log_prob(self, value: Any) -> tf.Tensor:
        logs, count = tf.math.log(value), tf.cast(self.event_size, self.dtype)
        shares = tf.nn.log_softmax(self.logits - self.temperature[..., None] * logs)
        constant = tf.math.lgamma(count) + (count - 1) * tf.math.log(self.temperature)
        return constant + tf.reduce_sum(shares - logs, -1)


@v1.distributions.RegisterKL(MultivariateNormalDiag, MultivariateNormalDiag)
def _kl_of_normals(a: Any, b: Any, name: str | None = None) -> tf.Tensor:
    return tf.reduce_sum(a._normal.kl_divergence(b._normal), -1, name=name)


@v1.distributions.RegisterKL(OneHotCategorical, OneHotCategorical)
def _kl_of_classes(a: Any, b: Any, name: str | None = None) -> tf.Tensor:
    return v1.distributions.kl_divergence(a._classes, b._classes, name=name)


def percentile(
    x: Any,
    q: Any,
    axis: Any = None,
    interpolation: str | None = None,
    keep_dims: bool = False,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """The entry that is `q` percent of the way from the least to the greatest."""
    # 1.15 counts from the greatest, which decides a tie between two nearest entries.
    roundings = {"nearest": tf.round, "lower": tf.math.ceil, "higher": tf.floor}
    if not (rounding := roundings.get(interpolation or "nearest")):
        raise ValueError(f"interpolation must be one of {list(roundings)}, not {interpolation!r}.")
    with v1.name_scope(name, "percentile"):
        x = tf.convert_to_tensor(x)
        if axis is None:
            samples = tf.reshape(x, [-1])
        else:
            axes = [index % x.shape.rank for index in tf.nest.flatten(axis)]
            kept = [index for index in range(x.shape.rank) if index not in axes]
            shape = [*(size_of(x, index) for index in kept), -1]
            samples = tf.reshape(tf.transpose(x, kept + axes), shape)
        count = tf.shape(samples)[-1]
        place = rounding(tf.cast(count - 1, tf.float64) * (1 - tf.cast(q, tf.float64) / 100))
        place = tf.clip_by_value(tf.cast(place, tf.int32), 0, count - 1)
        found = tf.math.top_k(samples, count).values[..., place]
        return tf.reshape(found, tf.shape(tf.reduce_max(x, axis, True))) if keep_dims else found
