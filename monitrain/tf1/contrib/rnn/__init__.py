"""The cells, wrappers and stacks of `tf.contrib.rnn` that TensorFlow no longer has."""
