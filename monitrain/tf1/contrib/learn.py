"""The small things of `tf.contrib.learn` that programs use without its estimators."""


class ModeKeys:
    """As `tf.estimator.ModeKeys`, where INFER is called PREDICT."""

    TRAIN = "train"
    EVAL = "eval"
    INFER = "infer"
