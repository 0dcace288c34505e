"""The session classes that old code gets: monitrain's, with the program's settings."""

import types
from collections.abc import Callable
from typing import Any

from tensorflow.compat import v1

from monitrain import session
from monitrain.tf1 import settings


class _WithSettings:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        chosen = settings.read()
        defaults = {"check_feeds": chosen.check_feeds, "fast": chosen.fast}
        super().__init__(*args, **defaults | kwargs)


class Session(_WithSettings, session.Session):
    pass


class InteractiveSession(_WithSettings, session.InteractiveSession):
    pass


class MonitoredSession(_WithSettings, session.MonitoredSession):
    pass


class MonitoredTrainingSession(_WithSettings, session.MonitoredTrainingSession):
    pass


def _copy_with(method: Callable[..., Any], **modules: Any) -> Callable[..., Any]:
    """A copy of a stock method that sees `modules` in place of those that its file imports."""
    names = method.__globals__ | modules
    return types.FunctionType(method.__code__, names, argdefs=method.__defaults__)


def _with_our_session(method: Callable[..., Any]) -> Callable[..., Any]:
    return _copy_with(method, session=types.SimpleNamespace(Session=Session))


class SessionManager(v1.train.SessionManager):
    """Stock's has no way to choose the class of the session that it makes."""

    _restore_checkpoint = _with_our_session(v1.train.SessionManager._restore_checkpoint)
    wait_for_session = _with_our_session(v1.train.SessionManager.wait_for_session)


class ChiefSessionCreator(v1.train.ChiefSessionCreator):
    """Puts our `Session` under a monitored session of TensorFlow's own."""

    _get_session_manager = _copy_with(
        v1.train.ChiefSessionCreator._get_session_manager,
        sm=types.SimpleNamespace(SessionManager=SessionManager),
    )
