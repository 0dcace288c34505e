"""Evaluating in a live session without moving training's random streams on.

A session keeps one kernel for each stateful op and shares it between runs. Evaluating through
`dropout(rate=placeholder)` would therefore use up numbers that training was going to draw.
"""

from collections.abc import Sequence

import tensorflow as tf

from monitrain.graph import Fetch, affected_by, copy_ops, draws, upstream


def isolate(fetches: Sequence[Fetch], feeds: Sequence[tf.Tensor]) -> list[Fetch]:
    """`fetches`, with a copy in place of each one that depends on a stateful random op.

    Copies have random kernels of their own, and share variables, tables and `feeds`.
    """
    if not fetches:
        return []
    graph = fetches[0].graph
    fed = {graph.as_graph_element(tensor) for tensor in feeds}
    resolved = [graph.as_graph_element(fetch) for fetch in fetches]
    needed = upstream(resolved, fed)
    random = list(filter(draws, needed))
    if not random:
        return list(fetches)
    with graph.as_default(), graph.name_scope(None), graph.name_scope("isolated"):
        copies = copy_ops(affected_by(random, needed, fed), {t: t for t in fed}, own_functions=True)
    pairs = zip(resolved, fetches, strict=True)
    return [fetch if copies[now] is now else copies[now] for now, fetch in pairs]
