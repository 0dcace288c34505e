"""File systems of clusters: no locks, no directory syncs, and outages."""

import errno
import fcntl
import os
import stat

import pytest
import tensorflow as tf

from monitrain import lock
from monitrain.errors import CheckpointError
from tests.checkpoints.runs import running, saved, steps


def failing(code):
    def call(*args):
        raise OSError(code, os.strerror(code))

    return call


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_locks(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(request.param))
    monkeypatch.setattr(lock, "RENEW_SECS", 0.02)


@pytest.mark.usefixtures("no_locks")
def test_the_lease_of_a_killed_job_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRE_SECS", 0.1)
    (tmp_path / ".lease").write_text("another node's")
    saved(tmp_path, 1)
    assert steps(tmp_path) == [1] and not (tmp_path / ".lease").exists()


@pytest.mark.usefixtures("no_locks")
def test_a_lease_that_is_being_renewed_refuses_a_second_writer(tmp_path, monkeypatch):
    first = lock.WriterLock(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(lock, "_held", {})  # As in another process.
        with pytest.raises(CheckpointError, match="Another run is writing"):
            lock.WriterLock(tmp_path)
    first.release()


@pytest.mark.usefixtures("no_locks")
def test_a_job_that_lost_its_lease_while_suspended_saves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECS", 1000)
    with pytest.raises(CheckpointError, match="Another run is writing"), running(tmp_path) as run:
        run.save(1)
        (tmp_path / ".lease").write_text("another node's")
        run.save(2)
    assert steps(tmp_path) == [1] and (tmp_path / ".lease").exists()


def test_a_missing_directory_sync_is_done_without_but_a_failed_one_is_an_error(
    tmp_path, monkeypatch
):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", fsync)
    saved(tmp_path, 1)
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(CheckpointError, match="Input/output error"):
        saved(tmp_path, 2)
    assert steps(tmp_path) == [1]


@pytest.mark.parametrize("error", [tf.errors.AbortedError, tf.errors.UnavailableError])
@pytest.mark.parametrize("operation", ["rename", "listdir"])
def test_an_outage_of_a_store_is_no_lost_task(tmp_path, monkeypatch, error, operation):
    def down(*args, **kwargs):
        raise error(None, None, "HTTP 503")

    directory = f"ram://{tmp_path.name}"
    with running(directory) as run:
        run.save(1)
        with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="HTTP 503"):
            patch.setattr(tf.io.gfile, operation, down)
            run.save(2)
        assert run.restore().step == 1
