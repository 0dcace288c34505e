import contextlib
import json
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import monitrain as mt
from monitrain.cluster import read_layout
from tests.support import Acts, blobs, classifier, config

TWO = {"worker": ["a:1", "b:1"]}
FIRST = {"type": "worker", "index": 0}


def layout_of(value, **environment):
    with pytest.MonkeyPatch.context() as patch:
        text = value if isinstance(value, str) else json.dumps(value)
        for name, setting in {"TF_CONFIG": text, **environment}.items():
            patch.setenv(name, setting)
        return read_layout()


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("{'cluster': 1}", "TF_CONFIG is not JSON"),
        ([], "TF_CONFIG is []"),
        ({"clusters": TWO}, "TF_CONFIG.cluster is missing"),
        ({"task": {"type": "ps"}}, "TF_CONFIG.cluster is missing"),
        ({"cluster": {"worker": {"1": "a:1"}}, "task": FIRST}, "every index from 0 on"),
        ({"cluster": TWO}, "TF_CONFIG.task is missing"),
        ({"cluster": {"workers": ["a:1"]}, "task": FIRST}, "Did you mean 'worker'?"),
        ({"cluster": {"worker": "a:1"}, "task": FIRST}, "TF_CONFIG.cluster.worker is 'a:1'"),
        ({"cluster": {"worker": ["a:1", "b"]}, "task": FIRST}, "cluster.worker[1] is 'b'"),
        (
            {"cluster": {"worker": ["a:70000", "b:1"]}, "task": FIRST},
            "cluster.worker[0] is 'a:70000'",
        ),
        ({"cluster": {**TWO, "ps": ["a:1"]}, "task": FIRST}, "cluster.ps[0] is 'a:1'"),
        ({"cluster": {"chief": ["a:1", "b:1"]}, "task": FIRST}, "cluster.chief is"),
        ({"cluster": {"ps": ["a:1"]}, "task": {"type": "ps"}}, 'with a "chief" or "worker"'),
        ({"cluster": TWO, "task": {"type": "ps", "index": 0}}, "task.type: Unknown job 'ps'"),
        ({"cluster": TWO, "task": {"type": "worker"}}, "task.index is missing"),
        ({"cluster": TWO, "task": {**FIRST, "index": 2}}, "task.index is 2"),
        ({"cluster": TWO, "task": FIRST, "rpc_layer": "mpi"}, "rpc_layer is 'mpi'"),
    ],
)
def test_a_malformed_config_names_the_field(value, complaint):
    with pytest.raises(mt.UsageError, match=re.escape(complaint)):
        layout_of(value)


@pytest.mark.parametrize(
    "value",
    [
        {"environment": "cloud", "cluster": {}, "task": {}, "job": {"args": []}},
        {"task": FIRST},
        {"cluster": None, "task": {"type": "master", "index": 0, "trial": "3"}},
        {"cluster": {"local": ["localhost"], "ps": []}},
    ],
)
def test_a_launchers_config_for_one_machine_is_no_cluster(value):
    assert layout_of(value) is None


@pytest.mark.parametrize(
    "changes",
    [
        {"cluster": {"worker": {"1": "b:1", "0": "a:1"}}},
        {"cluster": {"worker": ["grpc://a:1", "b:1"], "dispatcher": ["c:1"], "ps": []}},
        {"task": {"type": "worker", "index": 0.0, "trial": "3"}, "job": {}},
        {"rpc_layer": ""},
    ],
)
def test_other_spellings_that_tensorflow_reads_give_the_same_layout(changes):
    clean = {"cluster": TWO, "task": FIRST}
    assert layout_of(clean | changes) == layout_of(clean)


ANYTHING = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(["worker", "ps", "a:1", "b:2", "1", ""]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["worker", "ps", "type", "index"]), inner)
    ),
)


@given(cluster=ANYTHING | st.just(TWO), task=ANYTHING | st.just(FIRST))
def test_any_json_gives_a_layout_or_a_message(cluster, task):
    try:
        layout = layout_of({"cluster": cluster, "task": task})
    except mt.UsageError as error:
        assert str(error).startswith("TF_CONFIG.")
    else:
        assert layout is None or layout.me in layout.tasks


def test_the_chief_comes_first_and_the_timeout_is_read():
    cluster = {**TWO, "master": ["[::1]:5"]}
    value = {"cluster": cluster, "task": {"type": "worker", "index": "1"}}
    layout = layout_of(value, MONITRAIN_PEER_TIMEOUT="20")
    assert (layout.shard, layout.chief.address, layout.patience) == ((2, 3), "[::1]:5", 20)
    with pytest.raises(mt.UsageError, match="MONITRAIN_PEER_TIMEOUT='soon'"):
        layout_of(value, MONITRAIN_PEER_TIMEOUT="soon")


def sockets():
    found = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {name for name in found if name.startswith("socket:")}


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="Needs Linux's /proc.")
@pytest.mark.parametrize(
    "text", [None, " ", "{}", json.dumps({"cluster": {"worker": ["127.0.0.1:1"]}, "task": FIRST})]
)
def test_no_socket_is_opened_without_a_cluster(text, monkeypatch, tmp_path):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    if text is not None:
        monkeypatch.setenv("TF_CONFIG", text)
    assert read_layout() is None
    before, during = sockets(), []
    hooks = [Acts(2, lambda: during.append(sockets()))]
    mt.Trainer(classifier, config(tmp_path, devices=2), hooks=hooks).train(blobs(), blobs())
    assert during[0] | sockets() <= before
