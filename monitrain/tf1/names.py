"""How the modules that old code imports differ from today's. Tables only; `modules` reads them.

A member is written `module:name` and loads on first use. `{keras}` is the package of Keras 2.
"""


def _from(module: str, members: str) -> dict[str, str]:
    """Members of `module`, each written `name`, or `old=new` if it has another name there."""
    module = f"monitrain.tf1{module}" if module.startswith(".") else module
    pairs = (member.partition("=") for member in members.split())
    return {old: f"{module}:{new or old}" for old, _, new in pairs}


def _each(keys: str, prefix: str, value: str) -> dict[str, str]:
    return {prefix + key: value for key in keys.split()}


_PYTHON = "tensorflow.python"
_KERAS = "{keras}.api._v1.keras"

RENAMED = {
    "keras": "tensorflow.keras",
    "sklearn.externals.joblib": "joblib",
    "sklearn.externals.six": "six",
    "tensorflow.compat.v1": "tensorflow",
    "tensorflow.keras.backend.tf": "tensorflow",
    "tensorflow.keras.backend.tensorflow_backend": "tensorflow.keras.backend",
    "tensorflow_core": "tensorflow",
    f"{_PYTHON}.estimator": "tensorflow_estimator.python.estimator",
    f"{_PYTHON}.keras": "tensorflow.keras",
    f"{_PYTHON}.tpu.tpu_config": "tensorflow_estimator.python.estimator.tpu.tpu_config",
    f"{_PYTHON}.tpu.tpu_estimator": "tensorflow_estimator.python.estimator.tpu.tpu_estimator",
    f"{_PYTHON}.training.tracking.tracking": f"{_PYTHON}.trackable.autotrackable",
    f"{_PYTHON}.training.tracking.util": f"{_PYTHON}.checkpoint.checkpoint",
    f"{_PYTHON}.training.tracking.base": f"{_PYTHON}.trackable.base",
    f"{_PYTHON}.training.tracking.data_structures": f"{_PYTHON}.trackable.data_structures",
}
"""Modules that are served, with all below them, under another name."""

SOURCES = {
    "scipy.misc": "monitrain.tf1.scipy_misc",
    "scipy.sparse.linalg.eigen": "scipy.sparse.linalg",
    "scipy.sparse.linalg.eigen.arpack": "scipy.sparse.linalg",
    "tensorflow": "tensorflow.compat.v1",
    "tensorflow.estimator": "tensorflow_estimator.python.estimator.api._v1.estimator",
    "tensorflow.examples.tutorials.mnist.input_data": "monitrain.tf1.mnist",
    "tensorflow.pywrap_tensorflow": f"{_PYTHON}.pywrap_tensorflow",
    f"{_PYTHON}.distribute.distribution_strategy_context": f"{_PYTHON}.distribute.distribute_lib",
    f"{_PYTHON}.training.distribution_strategy_context": f"{_PYTHON}.distribute.distribute_lib",
    f"{_PYTHON}.training.training_ops": "monitrain.tf1.internals:training_ops",
    f"{_PYTHON}.training.checkpoint_management": f"{_PYTHON}.checkpoint.checkpoint_management",
}
"""Modules whose members come from a module of another name."""

BUILT_APART = ("tensorflow.contrib", "tensorflow.keras")
"""Packages that `modules` builds by rules of their own."""

KERAS_SOURCES = {
    **_each(
        "advanced_activations convolutional convolutional_recurrent core cudnn_recurrent "
        "embeddings local merge noise normalization pooling recurrent wrappers",
        "layers.",
        "api._v1.keras.layers",
    ),
    **_each("engine engine.topology engine.network", "", "api._v1.keras.layers"),
    **_each("data_utils generic_utils layer_utils", "utils.", "api._v1.keras.utils"),
    "objectives": "api._v1.keras.losses",
    "optimizer_v2": "src.optimizers.legacy",
    **{
        f"optimizer_v2.{name}": f"src.optimizers.legacy.{name}"
        for name in ("adadelta", "adagrad", "adam", "gradient_descent", "optimizer_v2", "rmsprop")
    },
}
"""For a module of old Keras, another place in Keras 2 that has its members."""

REPLACED = {
    "tensorflow": {
        **_from(".internals", "__version__=VERSION VERSION"),
        **_from(".old_ops", "Tensor"),
        **_from(".sessions", "Session InteractiveSession"),
    },
    "tensorflow.train": _from(
        ".sessions", "MonitoredSession MonitoredTrainingSession SessionManager"
    ),
    "tensorflow.keras.backend": _from(".keras", "function"),
    "tensorflow.version": _from(".internals", "VERSION"),
    "numpy": {
        **_from("builtins", "bool complex float int long=int object str unicode=str"),
        **_from(
            ".old_numpy",
            "append array array_split asanyarray asarray column_stack concatenate delete dstack "
            "fromstring hstack prod reshape save savez savez_compressed shape stack sum vstack",
        ),
    },
    "numpy.random": _from(".old_numpy", "choice permutation"),
    "yaml": _from(".python37", "load=load_yaml"),
}
"""Members that differ from today's of the same name."""

RESTORED = {
    "numpy": {
        **_from(
            "numpy",
            "Inf=inf Infinity=inf infty=inf PINF=inf NaN=nan NAN=nan float_=float64 "
            "complex_=complex128 cfloat=complex128 longfloat=longdouble string_=bytes_ "
            "unicode_=str_ bool8=bool_ int0=intp uint0=uintp object0=object_ product=prod "
            "cumproduct=cumprod alltrue=all sometrue=any round_=round row_stack=vstack "
            "mat=asmatrix trapz=trapezoid rank=ndim typeDict=sctypeDict",
        ),
        **_from("numpy.exceptions", "AxisError ComplexWarning VisibleDeprecationWarning"),
        **_from(".old_numpy", "NINF NZERO PZERO asscalar asfarray in1d math warnings"),
    },
    "numpy.lib": _from("numpy", "pad"),
    "scipy": _from("numpy", "array zeros ones arange sqrt exp log pi inf mean dot"),
    "scipy.ndimage": _from(".scipy_misc", "imread"),
    "scipy.signal": _from("scipy.signal.windows", "blackman gaussian hamming hann hanning=hann"),
    "tensorflow.keras.backend": _from(".keras", "image_dim_ordering set_image_dim_ordering"),
    "tensorflow.keras.engine": _from(_KERAS, "Model"),
    "tensorflow.keras.engine.network": _from(_KERAS, "Network=Model"),
    "tensorflow.keras.engine.topology": {
        **_from(_KERAS, "Network=Model"),
        **_from(f"{_KERAS}.utils", "get_source_inputs"),
    },
    "tensorflow.keras.experimental": _from(
        "{keras}.src.optimizers.schedules.learning_rate_schedule",
        "LinearCosineDecay NoisyLinearCosineDecay",
    ),
    "tensorflow.keras.layers.merge": _from("{keras}.src.layers.merging.base_merge", "_Merge"),
    "tensorflow.keras.models": _from(_KERAS, "Input"),
    "tensorflow.keras.optimizers": _from(
        f"{_KERAS}.optimizers",
        "adadelta=Adadelta adagrad=Adagrad adam=Adam rmsprop=RMSprop sgd=SGD",
    ),
    "tensorflow.keras.utils": _from("{keras}.src.utils.layer_utils", "print_summary"),
}
"""Members that today's module may lack."""

_BEFORE_1_15 = {
    "audio_summary": "tf.summary.audio",
    "batch_matmul": "tf.matmul",
    "complex_abs": "tf.abs",
    "concat_v2": "tf.concat",
    "histogram_summary": "tf.summary.histogram",
    "image_summary": "tf.summary.image",
    "inv": "tf.reciprocal",
    "merge_all_summaries": "tf.summary.merge_all",
    "merge_summary": "tf.summary.merge",
    "mul": "tf.multiply",
    "neg": "tf.negative",
    "nn.bidirectional_rnn": "tf.nn.static_bidirectional_rnn",
    "nn.rnn": "tf.nn.static_rnn",
    "nn.seq2seq": "tf.contrib.legacy_seq2seq",
    "pack": "tf.stack",
    "scalar_summary": "tf.summary.scalar",
    "select": "tf.where",
    "sub": "tf.subtract",
    "train.SummaryWriter": "tf.summary.FileWriter",
    "unpack": "tf.unstack",
}
_DATA = "tensorflow.data.experimental."

GONE = {
    **{
        f"tensorflow.{old}": f"TensorFlow 1.15 did not have it either. Use {new}."
        for old, new in _BEFORE_1_15.items()
    },
    "tensorflow.config.experimental_list_devices": "Use tf.config.list_logical_devices.",
    f"{_DATA}CheckpointInputPipelineHook": "Use tf.data.experimental.make_saveable_from_iterator.",
    f"{_DATA}MapVectorizationOptions": "Call batch before map instead.",
    **_each(
        "StatsAggregator StatsOptions bytes_produced_stats latency_stats",
        _DATA,
        "Remove it, and measure the input with TensorFlow's profiler.",
    ),
    **_each(
        "BoostedTreesClassifier BoostedTreesEstimator BoostedTreesRegressor",
        "tensorflow.estimator.",
        "TensorFlow removed its kernels. Use the ydf package, or scikit-learn's ensembles.",
    ),
    "tensorflow.keras.experimental.PeepholeLSTMCell": (
        "Use tf.nn.rnn_cell.LSTMCell with use_peepholes=True."
    ),
    "tensorflow.keras.experimental.export_saved_model": "Use model.save(path, save_format='tf').",
    "tensorflow.keras.experimental.load_from_saved_model": "Use tf.keras.models.load_model.",
    "tensorflow.keras.experimental.terminate_keras_multiprocessing_pools": "Remove the call.",
    "tensorflow.keras.mixed_precision.experimental": (
        "Use tf.train.experimental.MixedPrecisionLossScaleOptimizer."
    ),
    "tensorflow.keras.utils.HDF5Matrix": "Read the dataset with h5py.",
    "tensorflow.keras.utils.convert_all_kernels_in_model": "Flip each kernel with numpy.flip.",
    "tensorflow.keras.utils.multi_gpu_model": "Use tf.distribute.MirroredStrategy.",
    "tensorflow.keras.wrappers": "Use monitrain.sklearn, or the scikeras package.",
    "tensorflow.lite.experimental.get_potentially_supported_ops": "Remove the call.",
    "tensorflow.lite.experimental.nn": "Use tf.keras.layers.LSTM, which the converter fuses.",
    **_each(
        "AdagradParameters AdamParameters StochasticGradientDescentParameters",
        "tensorflow.tpu.experimental.",
        "TPU embeddings for Estimator need TensorFlow 2.15.",
    ),
    "numpy.cast": "Use numpy.asarray(values, dtype).",
    **_each(
        "cross_validation grid_search",
        "sklearn.",
        "Use sklearn.model_selection, whose splitters take other arguments.",
    ),
}
"""Names that cannot be served, and what to do."""
