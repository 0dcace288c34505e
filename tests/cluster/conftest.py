import contextlib

import pytest

from tests.cluster.stage import Stage


@pytest.fixture(scope="session")
def stage():
    with contextlib.closing(Stage()) as running:
        yield running
