import json

import numpy as np

from monitrain.data import open_source


def bound(data, **options):
    source = open_source(data, **{"batch_size": 4} | options)
    source.bind(["x", "y"], required=["x"])
    return source


def drain(source, limit=1000):
    """Consume the batches, and return column "x" of each."""
    seen = []
    while len(seen) < limit and (batches := source.peek(1)):
        seen.append(np.asarray(batches[0]["x"]).tolist())
        source.advance(1)
    return seen


def stored(state):
    """`state` after a trip through JSON."""
    text = json.dumps(state, default=lambda value: {"hex": bytes.hex(value)})
    return json.loads(text, object_hook=lambda d: bytes.fromhex(d["hex"]) if "hex" in d else d)


def resumed(make, stop, ahead=0):
    """A new source at the position of one that consumed `stop` batches and peeked `ahead`."""
    first, second = make(), make()
    first.advance(stop)
    first.peek(ahead)
    state = stored(first.state_dict())
    first.close()
    second.load_state_dict(state)
    return second
