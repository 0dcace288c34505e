"""`mt.MonitoredTrainingSession` on a cluster that the user's own code has wired up."""

import json
import os
import time

import pytest
import tensorflow as tf

import monitrain as mt
from tests.cluster.models import Trace, traced
from tests.cluster.stage import Cluster, on_stage, task_name, until
from tests.support import counter

v1 = tf.compat.v1


def join():
    """Start this task's server. Returns the session's arguments, and how to place ops."""
    config = json.loads(os.environ["TF_CONFIG"])
    job, index = config["task"]["type"], config["task"]["index"]
    server = tf.distribute.Server(config["cluster"], job, index)
    if job == "ps":
        server.join()
    device = f"/job:worker/task:{index}"
    filters = v1.ConfigProto(device_filters=["/job:ps", device])
    arguments = {"master": server.target, "is_chief": index == 0, "config": filters}
    return arguments, v1.train.replica_device_setter(1, worker_device=device)


@on_stage
def test_feeds_are_checked_and_a_restarted_chief_keeps_the_live_state(directory):
    def script(run_dir="run", last_step=10**6):
        arguments, setter = join()
        with tf.Graph().as_default():
            with v1.device(setter):
                graph = counter()
            hooks = [v1.train.StopAtStepHook(last_step=last_step), Trace(directory, 0.02)]
            with mt.MonitoredTrainingSession(
                checkpoint_dir=directory / run_dir, hooks=hooks, **arguments
            ) as session:
                first = session.step
                while not session.should_stop():
                    with pytest.raises(mt.MissingFeedError, match="x:0"):
                        session.run(graph.train_op)
                    session.run(graph.train_op, {graph.x: 1.0})
        return first

    cluster = Cluster(directory, worker=2, ps=1)
    tasks = cluster.start_all(script)
    until(lambda: traced(directory, "worker0") and len(traced(directory, "worker1")) > 10)
    tasks["worker0"].kill()
    tasks["worker1"].kill()
    reached = traced(directory, "worker1")[-1]
    assert cluster.start("worker0", lambda: script(last_step=reached + 9)).result() >= reached
    # Another run on the same server starts afresh, and the first then needs its checkpoint.
    assert cluster.start("worker0", lambda: script("other", 3)).result() == 0
    assert cluster.start("worker0", lambda: script(last_step=0)).result() == reached + 9


@on_stage
def test_sync_replicas_wait_for_each_other(directory):
    def script():
        arguments, setter = join()
        with tf.Graph().as_default():
            with v1.device(setter):
                x, w = v1.placeholder(tf.float32, ()), v1.get_variable("w", initializer=0.0)
                descent = v1.train.GradientDescentOptimizer(1.0)
                optimizer = v1.train.SyncReplicasOptimizer(descent, 2, total_num_replicas=2)
                train_op = optimizer.minimize(-w * x, v1.train.get_or_create_global_step())
            sync = optimizer.make_session_run_hook(arguments["is_chief"])
            hooks = [sync, v1.train.StopAtStepHook(last_step=10)]
            with mt.MonitoredTrainingSession(hooks=hooks, **arguments) as session:
                time.sleep(0 if arguments["is_chief"] else 1)
                while not session.should_stop():
                    session.run(train_op, {x: {"worker0": 1.0, "worker1": 3.0}[task_name()]})
                return session.run_without_hooks(w)

    tasks = Cluster(directory, worker=2, ps=1).start_all(script)
    assert tasks["worker0"].result() == tasks["worker1"].result() == 10 * (1 + 3) / 2
