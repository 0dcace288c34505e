"""The heads of `tf.contrib.estimator`: Estimator's own, but averaging the loss by default."""

import functools

from tensorflow_estimator.python.estimator.canned import head

_MEAN = "weighted_sum_over_batch_size"

binary_classification_head = functools.partial(
    head._binary_logistic_head_with_sigmoid_cross_entropy_loss, loss_reduction=_MEAN
)
multi_class_head = functools.partial(
    head._multi_class_head_with_softmax_cross_entropy_loss, loss_reduction=_MEAN
)
regression_head = functools.partial(head._regression_head, loss_reduction=_MEAN)
