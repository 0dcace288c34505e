"""`tf.contrib.seq2seq`, and the unrolled models of `tf.contrib.legacy_seq2seq`."""
