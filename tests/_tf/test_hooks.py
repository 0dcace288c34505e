import tensorflow as tf

from monitrain._tf import determinism, hooks
from monitrain._tf.graph import editing, function_def, is_stateful

v1 = tf.compat.v1


def test_stock_hooks_give_back_their_arguments():
    arguments = {
        "checkpoint_dir": "runs/a/",
        "save_secs": None,
        "save_steps": 5,
        "saver": object(),
        "checkpoint_basename": "mine",
        "scaffold": None,
        "listeners": [object()],
        "save_graph_def": False,
    }
    assert hooks.saver_hook_arguments(v1.train.CheckpointSaverHook(**arguments)) == arguments
    for arguments in ({"num_steps": 3}, {"last_step": 0}):
        assert hooks.stop_hook_arguments(v1.train.StopAtStepHook(**arguments)) == arguments


def test_the_writer_cache_is_the_one_that_stock_hooks_use(graph, tmp_path):
    writer = v1.summary.FileWriterCache.get(str(tmp_path))
    assert hooks.cached_writers().pop(str(tmp_path)) is writer
    writer.close()


def test_a_final_graph_can_be_edited_and_stays_final():
    graph = tf.Graph()
    graph.finalize()
    with editing(graph):
        draw = tf.function(lambda: tf.random.uniform([]), autograph=False)().op
    assert graph.finalized
    assert is_stateful(draw)
    assert "RandomUniform" in {n.op for n in function_def(graph, draw.get_attr("f").name).node_def}


def test_determinism_is_turned_off_again():
    with determinism.deterministic_ops(True):
        assert determinism.config.is_op_determinism_enabled()
    assert not determinism.config.is_op_determinism_enabled()
