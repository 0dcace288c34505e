"""Text to ids, from `tf.contrib.learn.preprocessing`.

Programs read the private attributes, and files saved by 1.15 hold them, so the names are 1.15's.
"""

import collections
import inspect
import io
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.tf1.imports import is_users

# An acronym, one word of a camel-case name, or a plain word.
TOKENIZER_RE = re.compile(r"[A-Z]{2,}(?![a-z])|[A-Z][a-z]+(?=[A-Z])|['\w\-]+")
_CONTAINERS = {
    *(("collections", "defaultdict"), ("builtins", "int"), ("numpy", "dtype")),
    *(("numpy.core.multiarray", "scalar"), ("numpy._core.multiarray", "scalar")),
    *(("__builtin__", "int"), ("__builtin__", "object"), ("copy_reg", "_reconstructor")),
}


def tokenizer(iterator: Iterable[str]) -> Iterator[list[str]]:
    return (TOKENIZER_RE.findall(text) for text in iterator)


class CategoricalVocabulary:
    """Numbers categories from 1, as it meets them. Once frozen, it gives a new one 0."""

    def __init__(self, unknown_token: Any = "<UNK>", support_reverse: bool = True) -> None:
        self._unknown_token, self._support_reverse = unknown_token, support_reverse
        self._freq: Any = collections.defaultdict(int)
        self._freeze = False
        self._number([])

    def __len__(self) -> int:
        return len(self._mapping)

    def freeze(self, freeze: bool = True) -> None:
        self._freeze = freeze

    def get(self, category: Any) -> int:
        if category not in self._mapping and not self._freeze:
            self._mapping[category] = len(self)
            if self._support_reverse:
                self._reverse_mapping.append(category)
        return self._mapping.get(category, 0)

    def add(self, category: Any, count: int = 1) -> None:
        if self.get(category):
            self._freq[category] += count

    def trim(self, min_frequency: int, max_frequency: int = -1) -> None:
        """Keep the counts strictly between the limits, and renumber, most frequent first."""
        ranked = sorted(self._freq, key=lambda c: (-self._freq[c], isinstance(c, str), c))
        limit = max_frequency if max_frequency > 0 else np.inf
        kept = [category for category in ranked if min_frequency < self._freq[category] < limit]
        self._freq = collections.defaultdict(int, {each: self._freq[each] for each in kept})
        self._number(kept)

    def reverse(self, class_id: int) -> Any:
        if not self._support_reverse:
            raise ValueError("This vocabulary was made with support_reverse=False.")
        return self._reverse_mapping[class_id]

    def _number(self, categories: list[Any]) -> None:
        self._reverse_mapping = [self._unknown_token, *categories]
        self._mapping = {category: index for index, category in enumerate(self._reverse_mapping)}


class VocabularyProcessor:
    """Turns each document into `max_document_length` word ids, padded with 0."""

    def __init__(
        self,
        max_document_length: int,
        min_frequency: int = 0,
        vocabulary: Any = None,
        tokenizer_fn: Callable | None = None,
    ) -> None:
        self.max_document_length, self.min_frequency = max_document_length, min_frequency
        self.vocabulary_ = vocabulary or CategoricalVocabulary()
        self._tokenizer = tokenizer_fn or tokenizer

    def fit(self, raw_documents: Iterable[str], unused_y: Any = None) -> "VocabularyProcessor":
        for words in self._tokenizer(raw_documents):
            for word in words:
                self.vocabulary_.add(word)
        if self.min_frequency > 0:
            self.vocabulary_.trim(self.min_frequency)
        self.vocabulary_.freeze()
        return self

    def fit_transform(self, raw_documents: Iterable[str], unused_y: Any = None) -> Iterator[Any]:
        return self.fit(raw_documents).transform(raw_documents)

    def transform(self, raw_documents: Iterable[str]) -> Iterator[Any]:
        for words in self._tokenizer(raw_documents):
            row = np.zeros(self.max_document_length, np.int64)
            for index, word in zip(range(len(row)), words, strict=False):
                row[index] = self.vocabulary_.get(word)
            yield row

    def reverse(self, documents: Iterable[Iterable[int]]) -> Iterator[str]:
        return (" ".join(map(self.vocabulary_.reverse, ids)) for ids in documents)

    def save(self, filename: str) -> None:
        with tf.io.gfile.GFile(filename, "wb") as file:
            file.write(pickle.dumps(self))

    @classmethod
    def restore(cls, filename: str) -> "VocabularyProcessor":
        """Read what `save` wrote, here or on 1.15."""
        with tf.io.gfile.GFile(filename, "rb") as file:
            processor = _Unpickler(io.BytesIO(file.read())).load()
        if isinstance(processor._tokenizer, _Tokenizer):
            processor._tokenizer = processor._tokenizer.function
        return processor


class _Unpickler(pickle.Unpickler):
    """Builds a vocabulary and nothing else, so that opening a file runs no code from it."""

    def find_class(self, module: str, name: str) -> Any:
        is_ours = module == __name__ or module.startswith("tensorflow.contrib.learn.")
        if is_ours and name in ("VocabularyProcessor", "CategoricalVocabulary", "tokenizer"):
            return globals()[name]
        if (module, name) in _CONTAINERS:
            return super().find_class(module, name)
        loaded = sys.modules.get(module)
        function: Any = getattr(loaded, name, None)
        is_own = inspect.isfunction(function) and function.__module__ == module
        if is_own and is_users(module, getattr(loaded, "__file__", None)):
            return _Tokenizer(function)
        raise pickle.UnpicklingError(
            f"This vocabulary needs {module}.{name}, and a file may not choose what runs. If that "
            "is its tokenizer_fn, it must be a function of your own, imported before restore()."
        )


class _Tokenizer:
    """Holds the program's own function. It is not callable, so the file cannot run it."""

    __slots__ = ("function",)

    def __init__(self, function: Callable) -> None:
        self.function = function
