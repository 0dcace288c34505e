"""The embedding functions of `tf.contrib.layers`, which tf-slim left out."""

from typing import Any

import tensorflow as tf

v1 = tf.compat.v1


def embed_sequence(
    ids: Any,
    vocab_size: int | None = None,
    embed_dim: int | None = None,
    unique: bool = False,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool = True,
    scope: Any = None,
    reuse: Any = None,
) -> tf.Tensor:
    """Look `ids` up in the model variable `embeddings`."""
    if not (reuse or (vocab_size and embed_dim)):
        raise ValueError("embed_sequence needs vocab_size and embed_dim, unless it is reusing.")
    with v1.variable_scope(scope, "EmbedSequence", [ids], reuse=reuse):
        table = v1.get_variable(
            "embeddings",
            [vocab_size, embed_dim] if vocab_size and embed_dim else None,
            initializer=initializer,
            regularizer=regularizer,
            trainable=trainable,
            collections=[v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.MODEL_VARIABLES],
        )
        return (embedding_lookup_unique if unique else v1.nn.embedding_lookup)(table, ids)


def embedding_lookup_unique(
    params: Any, ids: Any, partition_strategy: str = "mod", name: str | None = None
) -> tf.Tensor:
    """`embedding_lookup` that reads each distinct row once."""
    with v1.name_scope(name, "EmbeddingLookupUnique"):
        ids = tf.convert_to_tensor(ids)
        distinct, places = tf.unique(tf.reshape(ids, [-1]))
        rows = v1.nn.embedding_lookup(params, distinct, partition_strategy)
        return tf.gather(rows, tf.reshape(places, tf.shape(ids)))


def safe_embedding_lookup_sparse(
    embedding_weights: Any,
    sparse_ids: Any,
    sparse_weights: Any = None,
    combiner: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> tf.Tensor:
    """As the function in `tf.nn`, but a `combiner` of None is the mean."""
    return v1.nn.safe_embedding_lookup_sparse(
        embedding_weights, sparse_ids, sparse_weights, combiner or "mean", *args, **kwargs
    )
