"""What to tell a program that asks for a part of `tf.contrib` that is not here."""

import re

# The first pattern that matches the start of the dotted name gives the advice.
_WAYS_FORWARD = {
    r"cudnn_rnn": (
        "Use tf.contrib.rnn.LSTMBlockFusedCell or GRUBlockCellV2, or tf.keras.layers.LSTM or GRU, "
        "which use cuDNN on a GPU. Their variables differ, so cuDNN checkpoints will not restore."
    ),
    r"(layers|slim)\..*(column|feature)|feature_column": (
        "Use tf.feature_column: numeric_column, categorical_column_with_*, embedding_column and "
        "input_layer."
    ),
    r"learn\.(python\.learn\.)?datasets": "Read the data from a local file, as with numpy.loadtxt.",
    r"learn|estimator|linear_optimizer": "Use tf.estimator, and its train_and_evaluate.",
    r"distributions|bayesflow": "Use the tensorflow-probability package, which took it over.",
    r"gan": "Use the tensorflow-gan package, which took it over.",
    r"quantize|model_pruning": "Use the tensorflow-model-optimization package.",
    r"tensor_forest|boosted_trees": "Use the ydf package, or scikit-learn's ensembles.",
    r"factorization": "For k-means, use tf.estimator.experimental.KMeans.",
    r"ffmpeg": "Use tf.audio.decode_wav, or the tensorflow-io package.",
    r"graph_editor|copy_graph": "To rewire a graph, use tf.import_graph_def with an input_map.",
    r"mixed_precision": "Use tf.train.experimental.MixedPrecisionLossScaleOptimizer.",
    r"memory_stats": "Use tf.config.experimental.get_memory_info.",
    r"tfprof": "Use tf.profiler.",
    r"eager|checkpoint": "Use tf.GradientTape, tf.keras.Model and tf.train.Checkpoint.",
    r"data|training\.(batch_seq|.*sample)": "Use the methods of tf.data.Dataset.",
    r"distribute": "Use tf.distribute.",
}
_OTHERWISE = (
    "Check the spelling against the list in monitrain's docs/contrib.md. If TensorFlow 1.15 had "
    "it, copy its file from tensorflow/contrib in that release into your project, and import it "
    "from there."
)


def missing(dotted: str) -> str:
    ways = (way for pattern, way in _WAYS_FORWARD.items() if re.match(pattern, dotted))
    return (
        f"tf.contrib.{dotted} is not available: TensorFlow removed tf.contrib, and monitrain does "
        f"not supply this name. {next(ways, _OTHERWISE)}"
    )
