"""scikit-learn estimators over a build function or a Keras model function."""

from monitrain.errors import import_extra

import_extra("sklearn", extra="sklearn", feature="monitrain.sklearn")

from monitrain.sklearn.estimators import Classifier, Regressor  # noqa: E402

__all__ = ["Classifier", "Regressor"]
