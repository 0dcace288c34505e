"""A saved vocabulary is a pickle, but opening one runs nothing."""

import os
import pickle

import pytest

from monitrain.tf1.contrib.vocabulary import VocabularyProcessor


def by_letter(texts):
    return map(list, texts)


def test_the_programs_own_tokenizer_comes_back(tmp_path):
    VocabularyProcessor(3, tokenizer_fn=by_letter).fit(["ab"]).save(str(tmp_path / "words"))
    (row,) = VocabularyProcessor.restore(str(tmp_path / "words")).transform(["ba?"])
    assert row.tolist() == [2, 1, 0]


def test_a_file_that_would_call_a_function_is_refused(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    (tmp_path / "words").write_bytes(pickle.dumps(MakesDirectory()))
    with pytest.raises(pickle.UnpicklingError, match=r"os\.makedirs"):
        VocabularyProcessor.restore(str(tmp_path / "words"))
    assert not (tmp_path / "made").exists()
