"""The small things of `tf.contrib.learn` that programs use without its estimators."""

from monitrain.tf1 import mnist


class ModeKeys:
    """As `tf.estimator.ModeKeys`, where INFER is called PREDICT."""

    TRAIN = "train"
    EVAL = "eval"
    INFER = "infer"


def load_dataset(name: str) -> mnist.Datasets:
    """MNIST, from files in the folder MNIST-data."""
    if name != "mnist":
        raise ValueError(f"Only 'mnist' is available. Read {name!r} from a local file instead.")
    return mnist.load_mnist()
