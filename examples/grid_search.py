"""Tune a graph-mode classifier with scikit-learn: python examples/grid_search.py"""

import tensorflow.compat.v1 as tf
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import monitrain as mt
from monitrain.sklearn import Classifier


def build(input_shape, num_classes, hidden=16, learning_rate=0.01):
    x = tf.placeholder(tf.float32, [None, *input_shape])
    y = tf.placeholder(tf.int32, [None])
    features = tf.tanh(x @ tf.get_variable("hidden", [*input_shape, hidden]))
    logits = features @ tf.get_variable("output", [hidden, num_classes])
    loss = tf.losses.sparse_softmax_cross_entropy(y, logits)
    train_op = tf.train.AdamOptimizer(learning_rate).minimize(loss)
    return mt.Model(
        inputs={"x": x, "y": y}, train_op=train_op, loss=loss, outputs={"logits": logits}
    )


if __name__ == "__main__":
    x_train, x_test, y_train, y_test = train_test_split(*load_wine(return_X_y=True), random_state=0)
    pipeline = make_pipeline(StandardScaler(), Classifier(build, epochs=20, random_state=0))
    grid = {"classifier__model__hidden": [4, 32], "classifier__model__learning_rate": [1e-3, 1e-2]}
    search = GridSearchCV(pipeline, grid, cv=3).fit(x_train, y_train)
    print(f"Best: {search.best_params_}")
    print(f"Test accuracy: {search.score(x_test, y_test):.3f}")
