"""tf.contrib against what TensorFlow 1.15 recorded, and how its names load and fail."""

import gzip
import json
import struct
from pathlib import Path

import pytest

from monitrain.tf1 import contrib
from tests.support import start_python

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "recorded.json").read_text())

CHILD = """
    import runpy, sys
    import monitrain.tf1

    monitrain.tf1.enable()
    here, results = sys.argv[1:]
    runpy.run_path(f"{here}/imports.py")
    runpy.run_path(f"{here}/cases.py")["main"](results)
"""


def close_to(digest):
    if isinstance(digest, str):
        return digest
    return [digest[0], *(pytest.approx(number, rel=1e-3, abs=1e-4) for number in digest[1:])]


def test_imports_work_and_the_cases_equal_those_of_1_15(tmp_path):
    """One test, as parallel workers would each start the child process, which is slow."""
    process = start_python(CHILD, HERE, tmp_path / "results.json")
    _, errors = process.communicate(timeout=900)
    assert process.returncode == 0, errors
    cases = json.loads((tmp_path / "results.json").read_text())
    assert cases.keys() == RECORDED.keys()
    for name, recorded in RECORDED.items():
        found = cases[name]
        assert "error" not in found, found["error"]
        assert found["variables"] == recorded["variables"], name
        assert found["results"] == list(map(close_to, recorded["results"])), name
        gradients = {key: close_to(value) for key, value in recorded["gradients"].items()}
        assert found["gradients"] == gradients, name


def test_a_missing_module_names_the_way_forward():
    with pytest.raises(ImportError, match=r"tf\.contrib\.gan\.python .*tensorflow-gan"):
        contrib.load("gan.python")
    with pytest.raises(ImportError, match=r"tf\.contrib\.rnm .*Check the spelling"):
        contrib.load("rnm")


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [
        ("cudnn_rnn", "CudnnLSTM", "LSTMBlockFusedCell"),
        ("cudnn_rnn.python.ops.cudnn_rnn_ops", "CudnnGRU", "checkpoints will not restore"),
        ("distributions", "Wishart", "tensorflow-probability"),
        ("learn", "Experiment", "tf.estimator"),
        ("rnn", "GridLSTMCell", "copy its file"),
    ],
)
def test_a_missing_name_fails_only_where_it_is_used(module, name, advice):
    loaded = contrib.load(module)
    with pytest.raises(AttributeError, match=f"tf.contrib.{module}.{name} .*{advice}"):
        getattr(loaded, name)


def test_load_dataset_reads_mnist_from_local_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("MNIST-data").mkdir()
    for part, count in (("train", 5002), ("t10k", 3)):
        for kind, shape in (("images-idx3", (count, 1, 1)), ("labels-idx1", (count,))):
            header = struct.pack(f">{len(shape) + 1}I", 2048 + len(shape), *shape)
            Path(f"MNIST-data/{part}-{kind}-ubyte.gz").write_bytes(
                gzip.compress(header + b"\7" * count)
            )
    load_dataset = contrib.load("learn").datasets.load_dataset
    assert list(load_dataset("mnist").train.labels) == [7, 7]
    with pytest.raises(ValueError, match="Read 'iris' from a local file"):
        load_dataset("iris")


def test_a_vocabulary_saved_by_1_15_restores():
    words = contrib.load("learn.preprocessing").VocabularyProcessor.restore(
        str(HERE / "vocabulary")
    )
    assert list(words.reverse(words.transform(["b new a"]))) == ["b <UNK> a <UNK>"]
    assert len(words.vocabulary_) == 3
