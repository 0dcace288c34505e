"""The session classes that old code gets: monitrain's, with the program's `check_feeds`."""

import types
from collections.abc import Callable
from typing import Any

from tensorflow.compat import v1

from monitrain import session
from monitrain.tf1 import settings


class _WithSettings:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("check_feeds", settings.read().check_feeds)
        super().__init__(*args, **kwargs)


class Session(_WithSettings, session.Session):
    pass


class InteractiveSession(_WithSettings, session.InteractiveSession):
    pass


class MonitoredSession(_WithSettings, session.MonitoredSession):
    pass


class MonitoredTrainingSession(_WithSettings, session.MonitoredTrainingSession):
    pass


def _with_our_session(method: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a stock method in which `session.Session` is ours."""
    names = {**method.__globals__, "session": types.SimpleNamespace(Session=Session)}
    return types.FunctionType(method.__code__, names, argdefs=method.__defaults__)


class SessionManager(v1.train.SessionManager):
    """Stock's has no way to choose the class of the session that it makes."""

    _restore_checkpoint = _with_our_session(v1.train.SessionManager._restore_checkpoint)
    wait_for_session = _with_our_session(v1.train.SessionManager.wait_for_session)
