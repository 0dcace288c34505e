import pytest
import tensorflow as tf

import monitrain as mt

stock = tf.compat.v1.train.MonitoredTrainingSession
HOSTS = {
    "ours": lambda hooks, **options: mt.MonitoredTrainingSession(hooks=hooks, **options),
    "stock": lambda hooks, **options: stock(hooks=hooks, **options),
    "validator": lambda hooks, **options: stock(
        hooks=[mt.hooks.FeedValidatorHook(hooks)], **options
    ),
}


@pytest.fixture(params=HOSTS)
def host(request):
    """Each kind of session that a hook can find itself in."""
    return HOSTS[request.param]


@pytest.fixture(params=["ours", "validator"])
def checking_host(request):
    return HOSTS[request.param]
