import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.function import Defun

from monitrain.compiler.randomness import key_random_ops
from monitrain.graph import upstream
from tests.compiler import random_places as places

v1 = tf.compat.v1
pytestmark = pytest.mark.usefixtures("graph")


def uniform(**options):
    return tf.random.uniform([4], dtype=tf.float64, **options)


def run(fetches, feeds=None):
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        return session.run(fetches, feeds)


@pytest.mark.parametrize(("version", "seed"), [(1, None), (2, 7)])
@pytest.mark.parametrize("place", [*places.PLACES, places.compiled_function])
def test_draws_repeat_by_key_and_never_otherwise(graph, place, version, seed):
    graph.seed = seed
    with places.control_flow(version):
        weight = tf.Variable(tf.constant(1.0, tf.float64))
        values = place(lambda: weight * uniform())
        gradient = tf.gradients(values, weight)[0]
    keyed = key_random_ops([values, gradient])
    assert keyed.inexact == []
    with v1.Session() as session:
        session.run(weight.initializer)
        draws = [session.run(values, {keyed.key: k}) for k in ([0, 0], [0, 1], [1, 0], [1, 1])]
        draws += [session.run(values), session.run(values)]
    assert len(np.unique(draws)) == np.size(draws)
    again, slope = run([values, gradient], {keyed.key: [0, 1]})
    np.testing.assert_array_equal(again, draws[1])
    assert slope == pytest.approx(again.sum())


@pytest.mark.parametrize("version", [1, 2])
def test_an_imported_graph_draws_what_the_original_does(graph, version):
    with places.control_flow(version):
        values = places.nested_loops(uniform)
    definition = graph.as_graph_def()
    expected = run(values, {key_random_ops([values]).key: [3, 4]})
    with tf.Graph().as_default():
        (copy,) = tf.import_graph_def(definition, return_elements=[values.name], name="")
        np.testing.assert_array_equal(run(copy, {key_random_ops([copy]).key: [3, 4]}), expected)


@pytest.mark.parametrize("version", [1, 2])
def test_a_random_loop_condition(version):
    with places.control_flow(version):
        (count,) = tf.while_loop(lambda _: tf.random.uniform([]) < 0.8, lambda n: [n + 1], [0])
    key = key_random_ops([count]).key
    with v1.Session() as session:
        counts = [session.run(count, {key: [0, draw]}) for draw in range(400)]
        assert counts[:20] == [session.run(count, {key: [0, draw]}) for draw in range(20)]
    assert np.mean(counts) == pytest.approx(4, abs=0.7)


N = 20_000


def crop():
    boxes = tf.zeros([1, 0, 4])
    begin, size, _ = tf.image.sample_distorted_bounding_box(
        [50, 80, 3], boxes, area_range=[0.2, 0.6], use_image_if_no_bounding_boxes=True
    )
    return tf.concat([begin, size], 0)


def sampler(make, unique, **options):
    def draw():
        parts = make(tf.constant([[2]], tf.int64), 1, 4, unique, 9, **options)
        return tf.concat([tf.cast(tf.reshape(part, [-1]), tf.float32) for part in parts], 0)

    return lambda: repeat(draw)


def repeat(draw):
    return tf.map_fn(lambda _: tf.cast(draw(), tf.float32), tf.zeros(1500), parallel_iterations=1)


DISTRIBUTIONS = {
    "uniform": lambda: tf.random.uniform([N], 2, 5, tf.float16),
    "int": lambda: tf.random.uniform([N], -3, 9, tf.int64),
    "normal": lambda: tf.random.normal([N], 1, 3),
    "truncated": lambda: tf.random.truncated_normal([N]),
    "bounded": lambda: tf.transpose(
        tf.raw_ops.ParameterizedTruncatedNormal(
            shape=[2, N], means=[0.0, 5.0], stdevs=1.0, minvals=[-1.0, 4.0], maxvals=9.0
        )
    ),
    "shuffle": lambda: repeat(lambda: tf.random.shuffle(tf.range(5))),
    "categorical": lambda: tf.transpose(tf.random.categorical([[0.0, 1, 2], [3, 0, 0]], N)),
    "gamma": lambda: tf.random.gamma([N], [0.5, 4.0]),
    "poisson": lambda: tf.random.poisson([N], [0.5, 30.0], tf.int32),
    "crop": lambda: repeat(crop),
    "uniform candidates": sampler(tf.random.uniform_candidate_sampler, False),
    "log candidates": sampler(tf.random.log_uniform_candidate_sampler, True),
    "unigram candidates": sampler(
        tf.random.fixed_unigram_candidate_sampler,
        True,
        unigrams=[9, 1, 5, 2, 30, 1, 1, 4],
        distortion=0.75,
        num_reserved_ids=1,
    ),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_distribution_is_stocks(graph, name):
    graph.seed = 1
    values = tf.identity(DISTRIBUTIONS[name]())
    stock = run(values)
    keyed = key_random_ops([values])
    ours = run(values, {keyed.key: [1, 2]})
    assert keyed.inexact == []
    assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype)
    assert not np.array_equal(ours, stock)
    for power in (1, 2):
        a, b = stock.astype(float) ** power, ours.astype(float) ** power
        assert np.all(abs(a.mean(0) - b.mean(0)) <= 6 * a.std(0) / len(a) ** 0.5 + 1e-5)


def test_nearby_keys_ops_and_iterations_are_uncorrelated():
    values = places.loop(lambda: places.plain(lambda: tf.random.normal([N])))
    key = key_random_ops([values]).key
    with v1.Session() as session:
        rows = [session.run(values, {key: [s, d]}) for s in (-1, 0, 1) for d in range(4)]
    correlation = np.corrcoef(np.reshape(rows, (-1, N)))
    assert abs(correlation - np.eye(len(correlation))).max() < 5 / N**0.5


@pytest.mark.parametrize("graph_seed", [None, 5])
@pytest.mark.parametrize("seed", [0, 42])
@pytest.mark.parametrize("place", [places.plain, places.loop, places.function])
def test_ops_given_one_seed_share_a_stream(graph, place, seed, graph_seed):
    graph.seed = graph_seed
    values = [place(lambda s=s: uniform(seed=s)) for s in (seed, seed, seed + 1)]
    image, mask, other = run(values, {key_random_ops(values).key: [1, 2]})
    np.testing.assert_array_equal(image, mask)
    assert not np.isin(other, image).any()


def test_a_random_tensor_can_still_be_fetched_and_fed():
    noise = tf.random.uniform([2])
    assert noise.op.type == "RandomUniform"
    doubled = 2 * noise
    key_random_ops([doubled])
    by_object, by_name, result = run([noise, noise.name, doubled])
    assert list(2 * by_object) == list(2 * by_name) == list(result)
    assert list(run(doubled, {noise: [1, 2]})) == [2, 4]


def test_a_call_with_side_effects_runs_once():
    calls = tf.Variable(0)

    @tf.function(autograph=False)
    def step():
        calls.assign_add(1)
        return uniform()

    value = step()
    train_op = tf.group(value)
    key_random_ops([train_op])
    with tf.control_dependencies([value.op]):
        count = calls.read_value()
    assert run([train_op, value, value.op, count])[-1] == 1


def test_keying_again_changes_only_what_is_new(graph):
    noise = uniform()
    first = places.loop(uniform) + noise
    key = key_random_ops([first]).key
    version = graph.version
    assert key_random_ops([first]).key is key
    assert graph.version == version
    second = [noise + 0, uniform()]
    assert key_random_ops(second).key is key
    np.testing.assert_array_equal(run(second, {key: [0, 0]}), run(second, {key: [0, 0]}))
    assert key_random_ops([tf.constant(1)]).key is None
    v1.train.export_meta_graph()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("resource", [False, True])
def test_initialisers_and_datasets_are_left_alone(graph, resource, version):
    with places.control_flow(version):
        weight = v1.Variable(uniform(), use_resource=resource)
        data = tf.data.Dataset.range(3).map(lambda _: uniform())
        ready = v1.is_variable_initialized(weight)
        value = tf.cond(ready, weight.read_value, lambda: weight.initial_value)
        total = value + v1.data.make_one_shot_iterator(data).get_next()
    version = graph.version
    keyed = key_random_ops([total, weight.initializer])
    assert (keyed.key, keyed.inexact, graph.version) == (None, [], version)


def test_what_cannot_be_keyed_is_named_with_its_line():
    def python():
        return tf.numpy_function(np.random.rand, [], tf.float64)

    learned = tf.random.learned_unigram_candidate_sampler([[1]], 1, 2, True, 5)[0]
    keyed = key_random_ops([learned, tf.function(python, autograph=False)()])
    sampler_note, python_note = keyed.inexact
    assert "LearnedUnigramCandidateSampler at test_randomness.py:" in sampler_note
    assert f"PyFunc at test_randomness.py:{python.__code__.co_firstlineno + 1}" in python_note


def test_each_dropout_costs_no_op_of_its_own_but_a_bitcast():
    x = v1.placeholder(tf.float32, [None, 8])
    y = tf.nn.dropout(tf.nn.dropout(x, 0.5), 0.5)

    def count(feeds):
        return sum(op.type != "Const" for op in upstream([y], feeds))

    before = count([x])
    assert count([x, key_random_ops([y]).key]) == before + 4


def test_xla_draws_the_same_bits():
    def draw():
        return places.cond_in_loop(lambda: tf.random.uniform([9], 0, 2**30, tf.int32, seed=1))

    results = []
    for compiled in (False, True):
        with tf.Graph().as_default():
            values = tf.function(draw, autograph=False, jit_compile=compiled)()
            results.append(run(values, {key_random_ops([values]).key: [5, 6]}))
    np.testing.assert_array_equal(*results)


def test_a_defun_is_keyed_and_its_gradient_owned_up_to():
    x = tf.ones(4)
    values = Defun(tf.float32, func_name="noisy")(lambda a: a * tf.random.uniform([4]))(x)
    keyed = key_random_ops([values, *tf.gradients(values, x)])
    np.testing.assert_array_equal(*(run(values, {keyed.key: [1, 2]}) for _ in range(2)))
    assert ["SymbolicGradient" in note for note in keyed.inexact] == [True]


def test_keying_inside_a_function_keeps_the_graphs_version(graph):
    before = graph.graph_def_versions.producer
    key_random_ops([tf.function(lambda: tf.random.uniform([]), autograph=False)()])
    assert graph.graph_def_versions.producer == before
    assert tf.compat.v1.placeholder(tf.float32, []).shape == []


@pytest.mark.parametrize("seed", [0, 1, 2, 99])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_ops_with_one_seed_stay_in_step_wherever_they_are(graph, seed, position):
    graph.seed = 7

    def among_unseeded():
        draws = [uniform(seed=seed if place == position else None) for place in range(4)]
        return [draws.pop(position), *draws]

    in_cond = tf.cond(tf.constant(True), among_unseeded, among_unseeded)
    in_function = tf.function(among_unseeded, autograph=False)()
    fetches = [uniform(seed=seed), in_cond[0], in_function[0], *in_cond[1:], *in_function[1:]]
    fetches += [uniform() for _ in range(3)]
    values = run(fetches, {key_random_ops(fetches).key: [0, 1]})
    np.testing.assert_array_equal(values[1:3], [values[0]] * 2)
    assert len(np.unique(values[2:])) == np.size(values[2:])
