import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from monitrain.tf1.mnist import DataSet


@given(st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_each_epoch_gives_every_example_once_with_its_label(count, size, shuffle):
    size, labels = min(size, count), np.arange(count, dtype=np.uint8)
    data = DataSet(labels.reshape(-1, 1, 1, 1), labels, dtype=np.uint8, seed=0)
    batches = [data.next_batch(size, shuffle=shuffle) for _ in range(count)]
    images, given_labels = map(np.concatenate, zip(*batches, strict=True))
    assert (images[:, 0] == given_labels).all()
    assert (np.sort(given_labels.reshape(size, count)) == labels).all()
