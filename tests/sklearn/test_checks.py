from sklearn.utils.estimator_checks import parametrize_with_checks

from monitrain.sklearn import Classifier, Regressor


@parametrize_with_checks([Classifier(epochs=10), Regressor(epochs=10)])
def test_scikit_learn_check(estimator, check):
    check(estimator)
