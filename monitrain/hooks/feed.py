"""A hook that feeds."""

from collections.abc import Mapping
from typing import Any

from monitrain.hooks.base import BuiltinHook
from monitrain.runtime.entry import DefaultFeeds


class FeedHook(BuiltinHook):
    """Feeds every run.

    Args:
        feeds: Values, or functions of the number of steps completed. The Trainer may call a
            function a little ahead of its step.
        default: Give way to the caller or another hook that feeds the same tensor.
        eval_feeds: What evaluation and prediction are fed, such as a `keep_prob` of 1.
    """

    state_key = "FeedHook"

    def __init__(
        self,
        feeds: Mapping[Any, Any],
        *,
        default: bool = False,
        eval_feeds: Mapping[Any, Any] | None = None,
    ) -> None:
        super().__init__(feeds=DefaultFeeds(feeds) if default else feeds, eval_feeds=eval_feeds)
