"""Merges what the caller and the hooks feed and fetch, and names every problem before the step."""

from monitrain.feeds.checker import FeedChecker, Prepared
from monitrain.feeds.problems import FeedConflictError, FeedValueError, MissingFeedError
from monitrain.feeds.requests import CALLER, Request
from monitrain.feeds.rules import Rule

__all__ = [
    "CALLER",
    "FeedChecker",
    "FeedConflictError",
    "FeedValueError",
    "MissingFeedError",
    "Prepared",
    "Request",
    "Rule",
]
