"""The parts of `tf.contrib.lookup` whose arguments differ from TensorFlow's own."""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops import lookup_ops


class HashTable(lookup_ops.StaticHashTableV1):
    """A table that is filled once. Tables with one `shared_name` are one table."""

    def __init__(
        self,
        initializer: Any,
        default_value: Any,
        shared_name: str | None = None,
        name: str | None = None,
    ) -> None:
        self._given_shared_name = shared_name
        super().__init__(initializer, default_value, name)

    def _create_resource(self) -> tf.Tensor:
        self._shared_name: str = self._given_shared_name or self._shared_name
        return super()._create_resource()

    @property
    def init(self) -> tf.Operation:
        return self.initializer


def index_table_from_tensor(mapping: Any, *args: Any, **kwargs: Any) -> Any:
    return lookup_ops.index_table_from_tensor(mapping, *args, **kwargs)


def index_to_string_table_from_tensor(mapping: Any, *args: Any, **kwargs: Any) -> Any:
    return lookup_ops.index_to_string_table_from_tensor(mapping, *args, **kwargs)


def string_to_index(
    tensor: Any, mapping: Any, default_value: int = -1, name: str | None = None
) -> tf.Tensor:
    return index_table_from_tensor(mapping, default_value=default_value, name=name).lookup(tensor)


def index_to_string(
    tensor: Any, mapping: Any, default_value: str = "UNK", name: str | None = None
) -> tf.Tensor:
    return index_to_string_table_from_tensor(mapping, default_value, name).lookup(tensor)
