import pytest
import tensorflow as tf
from tensorflow.python.ops import data_flow_ops

from monitrain import graph as tools

v1 = tf.compat.v1


def names(ops):
    return sorted(op.name for op in ops)


def written(fetch):
    return names(tools.state_written(tools.upstream([fetch])))


@pytest.mark.parametrize("resource", [True, False])
def test_an_assignment_writes_its_target_and_reads_its_source(graph, resource):
    a, b = (v1.Variable(1.0, name=name, use_resource=resource) for name in "ab")
    update = v1.assign(a, b)
    ops = tools.upstream([update])
    assert names(tools.state_read(ops)) == ["a", "b"]
    assert [variable.op.name for variable in tools.written_variables(ops)] == ["a"]
    assert tools.writers(b) == [b.initializer]


def test_writes_are_followed_into_conds_loops_and_functions(graph, control_flow):
    a, b = (v1.Variable(1.0, name=name, use_resource=True) for name in "ab")
    add = tf.function(lambda: a.assign_add(b), autograph=False)

    def body(x):
        return [tf.cond(x > b, add, lambda: x + b)]

    (result,) = tf.nest.flatten(tf.while_loop(lambda x: x < 5, body, [0.0]))
    assert written(result) == ["a"]
    assert names(tools.state_read(tools.upstream([result]))) == ["a", "b"]
    assert len(tools.writers(a)) == 2
    assert len(tools.writers(b)) == 1


def test_generators_tables_and_iterators_are_state(graph):
    generator = tf.random.Generator.from_seed(1)
    noise = generator.normal([])
    assert written(noise) == [generator.state.op.name]
    assert any(map(tools.changes_state, tools.upstream([noise])))

    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    key = tf.constant(1, tf.int64)
    assert written(table.lookup(key)) == []
    assert written(table.insert(key, 1.0)) == [table.resource_handle.op.name]
    assert tools.changes_state(table.insert(key, 1.0))

    batch = v1.data.make_one_shot_iterator(tf.data.Dataset.range(3)).get_next()
    assert written(batch) == ["OneShotIterator"]
    assert tools.reads_input(batch.op)
    assert not tools.changes_state(batch.op)


def test_what_ends_with_the_run_is_not_state(graph):
    handle, flow = tf.raw_ops.TensorArrayV3(size=1, dtype=tf.float32)
    write = tf.raw_ops.TensorArrayWriteV3(handle=handle, index=0, value=1.0, flow_in=flow)
    assert not tools.state_read(tools.upstream([write]))


def test_a_mirrored_variable_has_writers(graph):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        variable = v1.get_variable("w", initializer=1.0, use_resource=True)
        update = variable.assign(2.0)
        assert len(tools.writers(variable)) == 2
        assert len(tools.written_variables(tools.upstream([update]))) == 1


def test_a_staging_area_is_state_though_it_has_no_handle(graph):
    area, other = (data_flow_ops.StagingArea([tf.float32]) for _ in range(2))
    put = area.put([tf.constant(1.0)])
    taken = tf.function(area.get, autograph=False)()
    assert written(put) == written(taken[0]) == [put.name]
    assert written(other.get()[0]) not in ([], [put.name])
    assert not written(area.size())
    assert tools.state_read(tools.upstream([area.size()])) == {put}


def test_taking_a_batch_uses_the_variables_that_its_pipeline_captured(graph):
    scale, count = (v1.Variable(1, name=name, use_resource=True) for name in ("scale", "count"))
    data = tf.data.Dataset.from_tensors(1).map(lambda n: n * scale).map(lambda n: count.assign(n))
    batch = v1.data.make_initializable_iterator(data).get_next()
    assert names(tools.state_read(tools.upstream([batch]))) == ["IteratorV2", "count", "scale"]
    assert written(batch) == ["IteratorV2", "count"]
