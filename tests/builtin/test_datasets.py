import contextlib
import gzip
import io
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitrain.builtin import load_data
from monitrain.errors import UsageError

IMAGES = np.arange(3 * 8 * 8, dtype=np.uint8).reshape(3, 8, 8)
LABELS = np.array([2, 0, 1], np.uint8)
SCALED = IMAGES.astype(np.float32) / 255


def idx(array, shape=None):
    shape = shape or array.shape
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + array.tobytes()


def npy(array, shape):
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + array.tobytes()


def load_idx(directory, images):
    (directory / "train-images-idx3-ubyte").write_bytes(images)
    (directory / "train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    return load_data(str(directory))


def load_npz(directory, **arrays):
    np.savez_compressed(directory / "data.npz", **arrays)
    return load_data(str(directory / "data.npz"))


def test_digits_have_a_fixed_balanced_split():
    train, test = load_data("digits")
    assert (train["x"].shape, test["x"].shape) == ((1442, 8, 8), (355, 8, 8))
    assert (train["x"].dtype, train["x"].min(), train["x"].max()) == (np.float32, 0, 1)
    assert np.bincount(test["y"]).tolist() == [35, 36, 35, 36, 36, 36, 36, 35, 34, 36]


def test_data_and_signatures_need_no_tensorflow():
    code = (
        "import inspect, sys; from monitrain.builtin import *; load_data('digits');"
        "[inspect.signature(build) for build in MODELS.values()];"
        "sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("pattern", "test_name", "pack"),
    [
        ("{}-{}-idx{}-ubyte", "t10k", bytes),
        ("{}-{}-idx{}-ubyte.gz", "t10k", gzip.compress),
        ("{}-{}-idx{}-ubyte.gz", "t10k", bytes),
        ("{}-{}.idx{}-ubyte", "t10k", bytes),
        ("EMNIST-digits-{}-{}-IDX{}-UBYTE.GZ", "Test", gzip.compress),
    ],
)
def test_idx_names_and_compression(pattern, test_name, pack, tmp_path):
    for split, n in (("train", 3), (test_name, 2)):
        (tmp_path / pattern.format(split, "images", 3)).write_bytes(pack(idx(IMAGES[:n])))
        (tmp_path / pattern.format(split, "labels", 1)).write_bytes(pack(idx(LABELS[:n])))
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"left by macOS")
    train, test = load_data(str(tmp_path))
    np.testing.assert_array_equal(train["x"], SCALED, strict=True)
    assert (train["y"].tolist(), test["y"].tolist()) == ([2, 0, 1], [2, 0])


def test_an_unpacked_copy_is_fine_and_another_data_set_is_not(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
    assert load_idx(tmp_path, idx(IMAGES))[1] is None
    (tmp_path / "emnist-train-images-idx3-ubyte").write_bytes(idx(IMAGES))
    with pytest.raises(UsageError, match="more than one data set"):
        load_data(str(tmp_path))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (b"", "truncated"),
        (b"<html>Not found</html>", "IDX header"),
        (idx(IMAGES)[:-1], "truncated"),
        (idx(IMAGES) + b"\0", "more than the shape"),
        (idx(IMAGES[:2]), "not one label for each image"),
        (idx(IMAGES, [2**32 - 1] * 3), "claims shape"),
        (gzip.compress(idx(IMAGES))[:-9], "truncated"),
        (gzip.compress(idx(IMAGES))[:-8] + bytes(8), "CRC"),
        (gzip.compress(idx(IMAGES, [2**20, 32, 32])), "limit is 256 MiB plus 200 times"),
    ],
    ids=range(9),
)
def test_bad_idx_files_are_refused_by_name(images, message, tmp_path):
    with pytest.raises(UsageError, match=f"train-images-idx3-ubyte.*{message}"):
        load_idx(tmp_path, images)


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(UsageError, match="no file train-images-idx3-ubyte"):
        load_data(str(tmp_path))
    with pytest.raises(UsageError, match=r"'digit' does not exist\. Give 'digits'"):
        load_data("digit")
    with pytest.raises(UsageError, match="no training data"):
        load_npz(tmp_path, x_test=IMAGES)


@pytest.mark.parametrize(
    "names", ["x_train y_train x_test y_test", "X_train Y_train test_x test_y"]
)
def test_npz_with_splits(names, tmp_path):
    arrays = [np.asfortranarray(IMAGES), LABELS[:, None], IMAGES[:1], LABELS[:1, None]]
    train, test = load_npz(tmp_path, **dict(zip(names.split(), arrays, strict=True)))
    np.testing.assert_array_equal(train["x"], SCALED, strict=True)
    np.testing.assert_array_equal(test["x"], SCALED[:1], strict=True)
    assert (train["y"].tolist(), test["y"].tolist()) == ([2, 0, 1], [2])


def test_npz_with_plain_columns_scales_only_images(tmp_path):
    flat = IMAGES.reshape(3, 64)
    others = {"tokens": flat, "mask": IMAGES, "bits": IMAGES % 2, "Name": np.array(list("abc"))}
    train, test = load_npz(tmp_path, x=flat, **others)
    np.testing.assert_array_equal(train.pop("x"), SCALED.reshape(3, 64))
    np.testing.assert_equal(train, others)
    assert test is None


@pytest.mark.parametrize(("train", "test"), [(SCALED, IMAGES), (IMAGES, IMAGES * 1.0)])
def test_images_of_two_types_are_refused(train, test, tmp_path):
    with pytest.raises(UsageError, match=f"'x' is {train.dtype} for training and {test.dtype} for"):
        load_npz(tmp_path, x_train=train, x_test=test)


@pytest.mark.parametrize(("train", "test"), [(IMAGES, IMAGES % 2), (IMAGES % 2, IMAGES)])
def test_training_and_test_images_get_one_scale(train, test, tmp_path):
    loaded = load_npz(tmp_path, image_train=train, image_test=test)
    for split, saved in zip(loaded, (train, test), strict=True):
        np.testing.assert_allclose(split["image"] * 255, saved, rtol=1e-6)


def test_other_names_are_never_scaled_and_photographs_among_them_are_named(tmp_path, caplog):
    arrays = {"seg": IMAGES % 5, "frames": np.arange(768).astype(np.uint8).reshape(3, 16, 16)}
    np.testing.assert_equal(load_npz(tmp_path, **arrays)[0], arrays)
    assert "'frames'" in caplog.text and "'seg'" not in caplog.text


@pytest.mark.parametrize("name", ["t10k-images-idx3-ubyte (1).gz", "Test_images.idx", "valid.bin"])
def test_a_test_file_that_is_not_recognised_is_named(name, tmp_path, caplog):
    (tmp_path / name).write_bytes(idx(IMAGES))
    (tmp_path / "latest.txt").touch()
    assert load_idx(tmp_path, idx(IMAGES))[1] is None
    assert name in caplog.text and "latest" not in caplog.text
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx(LABELS))
    with pytest.raises(UsageError, match="no file t10k-images") as caught:
        load_data(str(tmp_path))
    assert name in str(caught.value)


def test_pickled_arrays_are_refused_unread(tmp_path):
    with pytest.raises(UsageError, match=r"array 'x' in .*data\.npz.*pickled"):
        load_npz(tmp_path, x=np.array([{}, None]))


@pytest.mark.parametrize("shape", [(10**12,), (-1, -3), (4,)])
def test_npy_headers_with_impossible_shapes_are_refused(shape, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("x.npy", npy(LABELS, shape))
    with pytest.raises(UsageError, match=r"array 'x' .* claims shape"):
        load_data(str(tmp_path / "data.npz"))


def test_an_npz_that_unpacks_past_the_limit_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy(LABELS, (2**30,)))
        archive.infolist()[0].file_size = 2**30 + 128
    with pytest.raises(UsageError, match=r"data\.npz.*limit is 256 MiB"):
        load_data(str(tmp_path / "data.npz"))


@given(place=st.floats(0, 1, exclude_max=True), flip=st.integers(0, 255))
def test_a_damaged_npz_never_gives_other_values(tmp_path, place, flip):
    load_npz(tmp_path, x=IMAGES)
    path = tmp_path / "data.npz"
    data = bytearray(path.read_bytes())
    at = int(place * len(data))
    data[at] ^= flip
    path.write_bytes(data if flip else data[:at])
    with contextlib.suppress(UsageError):
        np.testing.assert_array_equal(load_data(str(path))[0]["x"], SCALED)


@pytest.mark.parametrize("name", ["x_val", "testX"])
def test_test_arrays_under_other_names_are_named(tmp_path, caplog, name):
    np.savez(tmp_path / "data.npz", x=np.ones((2, 3)), **{name: np.ones((2, 3))})
    assert load_data(str(tmp_path / "data.npz"))[1] is None
    assert f"no test data, as ['{name}']" in caplog.text
