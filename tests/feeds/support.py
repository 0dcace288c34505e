"""Runs requests through the checker and a real session."""

import tensorflow as tf

from monitrain.feeds import CALLER, Request


def requests_of(step):
    hooks = [Request(f"FixedHook #{i}", *hook) for i, hook in enumerate(step.hooks, 1)]
    return [Request(CALLER, step.fetches, step.feed_dict), *hooks]


def run(session, checker, requests, step=0):
    prepared = checker.prepare(requests, step)
    feeds = dict(zip(prepared.signature.feeds, prepared.values, strict=True))
    try:
        return prepared.results(session.run(prepared.signature.fetches, feeds))
    except tf.errors.OpError as error:
        raise prepared.explain(error) from None
