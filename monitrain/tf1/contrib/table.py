"""Where each name of `tf.contrib` comes from.

A module is a mapping from a source to names. A source is `module` or `module:attribute`, and a
leading dot means this package. A name is `name`, `name=name_in_the_source`, or `*` for all.
"""

Sources = dict[str, str]

V1 = "tensorflow:compat.v1"
CORE = "tensorflow.python"
ESTIMATOR = "tensorflow_estimator.python.estimator"

LAYERS = {
    "tf_slim.layers": "*",
    ".embeddings": "embed_sequence embedding_lookup_unique safe_embedding_lookup_sparse",
}
FRAMEWORK = {
    "tf_slim.ops.arg_scope": """add_arg_scope arg_scope arg_scoped_arguments current_arg_scope
        has_arg_scope""",
    "tf_slim.ops.variables": """VariableDeviceChooser add_model_variable assert_global_step
        assert_or_get_global_step assign_from_checkpoint assign_from_checkpoint_fn
        assign_from_values assign_from_values_fn create_global_step filter_variables
        get_global_step get_local_variables get_model_variables get_or_create_global_step
        get_trainable_variables get_unique_variable get_variable_full_name get_variables
        get_variables_by_name get_variables_by_suffix get_variables_to_restore global_variable
        local_variable model_variable variable""",
    V1: """TensorSpec argsort assert_same_float_dtype assert_scalar
        convert_to_tensor_or_sparse_tensor is_tensor sort""",
    f"{V1}.train": "init_from_checkpoint list_variables load_checkpoint load_variable",
    f"{CORE}.framework.ops": """get_name_scope prepend_name_scope strip_name_scope
        get_graph_from_inputs=_get_graph_from_inputs""",
    f"{CORE}.framework.smart_cond": "smart_case smart_cond smart_constant_value",
    f"{CORE}.framework.tensor_spec": "BoundedTensorSpec",
    f"{CORE}.ops.confusion_matrix": "remove_squeezable_dimensions",
    f"{CORE}.ops.data_flow_ops": "RecordInput",
    f"{CORE}.ops.init_ops": """convolutional_delta_orthogonal convolutional_orthogonal_1d
        convolutional_orthogonal_2d convolutional_orthogonal_3d""",
    f"{CORE}.training.checkpoint_ops": """load_embedding_initializer=_load_embedding_initializer
        load_and_remap_matrix_initializer=_load_and_remap_matrix_initializer""",
    f"{CORE}.util.deprecation": "deprecated deprecated_arg_values deprecated_args",
}
RNN = {
    f"{V1}.nn.rnn_cell": """BasicLSTMCell BasicRNNCell DeviceWrapper DropoutWrapper GRUCell
        LSTMCell LSTMStateTuple MultiRNNCell RNNCell ResidualWrapper""",
    f"{V1}.nn": "static_bidirectional_rnn static_rnn static_state_saving_rnn",
    f"{CORE}.ops.rnn": """best_effort_input_batch_size=_best_effort_input_batch_size
        transpose_batch_time=_transpose_batch_time""",
    ".rnn.cells": """Conv1DLSTMCell Conv2DLSTMCell Conv3DLSTMCell ConvLSTMCell GRUBlockCell
        GRUBlockCellV2 LSTMBlockCell LayerNormBasicLSTMCell NASCell""",
    ".rnn.fused": "FusedRNNCell FusedRNNCellAdaptor LSTMBlockFusedCell TimeReversedFusedRNN",
    ".rnn.parts": "_Linear=Linear _linear=linear",
    ".rnn.stacks": "stack_bidirectional_dynamic_rnn stack_bidirectional_rnn",
    ".rnn.wrappers": """AttentionCellWrapper EmbeddingWrapper HighwayWrapper
        InputProjectionWrapper OutputProjectionWrapper""",
    f"{CORE}.ops.rnn_cell_impl": "LayerRNNCell",
}
SEQ2SEQ = {
    ".seq2seq.attention": """AttentionWrapper AttentionWrapperState
        _compute_attention=compute_attention""",
    ".seq2seq.beam_search": """BeamSearchDecoder BeamSearchDecoderOutput BeamSearchDecoderState
        FinalBeamSearchDecoderOutput gather_tree tile_batch""",
    ".seq2seq.decoding": "BasicDecoder BasicDecoderOutput Decoder dynamic_decode",
    ".seq2seq.helpers": """CustomHelper GreedyEmbeddingHelper Helper InferenceHelper
        SampleEmbeddingHelper ScheduledEmbeddingTrainingHelper TrainingHelper
        _unstack_ta=unstack_to_array""",
    ".seq2seq.loss": "sequence_loss",
    ".seq2seq.mechanisms": """AttentionMechanism BahdanauAttention LuongAttention hardmax
        _BaseAttentionMechanism=BaseAttentionMechanism _bahdanau_score=bahdanau_score
        _luong_score=luong_score""",
    ".seq2seq.monotonic": """BahdanauMonotonicAttention LuongMonotonicAttention
        monotonic_attention safe_cumprod""",
    f"{CORE}.ops.rnn": "_transpose_batch_time",
}
LEGACY_SEQ2SEQ = {
    ".seq2seq.legacy_decoders": """attention_decoder embedding_attention_decoder
        embedding_rnn_decoder rnn_decoder _extract_argmax_and_embed=extract_argmax_and_embed""",
    ".seq2seq.legacy_models": """basic_rnn_seq2seq embedding_attention_seq2seq
        embedding_rnn_seq2seq model_with_buckets sequence_loss sequence_loss_by_example
        tied_rnn_seq2seq""",
}
CRF = {
    ".crf": """crf_binary_score crf_decode crf_log_likelihood crf_log_norm crf_sequence_score
        crf_unary_score viterbi_decode""",
}
LOOKUP = {
    f"{CORE}.ops.lookup_ops": """FastHashSpec HasherSpec IdTableWithHashBuckets
        InitializableLookupTableBase KeyValueTensorInitializer LookupInterface
        MutableDenseHashTable=DenseHashTable MutableHashTable StrongHashSpec TableInitializerBase
        TextFileIdTableInitializer TextFileIndex TextFileInitializer
        TextFileStringTableInitializer index_table_from_file index_to_string_table_from_file""",
    ".lookup": """HashTable index_table_from_tensor index_to_string
        index_to_string_table_from_tensor string_to_index""",
}
DATA = {
    f"{V1}.data.experimental": """AUTOTUNE Counter CsvDataset Optional RandomDataset Reducer
        SqlDataset TFRecordWriter bucket_by_sequence_length choose_from_datasets copy_to_device
        dense_to_sparse_batch enumerate_dataset get_next_as_optional get_single_element
        group_by_reducer group_by_window ignore_errors make_batched_features_dataset
        make_csv_dataset make_saveable_from_iterator map_and_batch parallel_interleave
        parse_example_dataset prefetch_to_device rejection_resample sample_from_datasets scan
        shuffle_and_repeat unbatch unique""",
    f"{V1}.data": "Dataset FixedLengthRecordDataset Iterator TFRecordDataset TextLineDataset",
    ".data": """batch_and_drop_remainder padded_batch_and_drop_remainder sliding_window_batch
        sloppy_interleave""",
}
DISTRIBUTIONS = {
    f"{V1}.distributions": """Bernoulli Beta Categorical Dirichlet DirichletMultinomial
        Distribution Exponential FULLY_REPARAMETERIZED Gamma Laplace Multinomial
        NOT_REPARAMETERIZED Normal RegisterKL ReparameterizationType StudentT Uniform
        kl_divergence""",
    f"{CORE}.ops.distributions.normal": "NormalWithSoftplusScale",
    f"{CORE}.ops.distributions.util": """fill_triangular fill_triangular_inverse
        matrix_diag_transform reduce_weighted_logsumexp softplus_inverse tridiag""",
    ".distributions": """MultivariateNormalDiag OneHotCategorical RelaxedOneHotCategorical
        percentile""",
}
OPT = {
    ".optimizers": """AdamWOptimizer DecoupledWeightDecayExtension LazyAdamOptimizer
        MomentumWOptimizer MovingAverageOptimizer NadamOptimizer
        extend_with_decoupled_weight_decay""",
    ".scipy_optimizer": "ScipyOptimizerInterface",
}
TRAINING = {
    "tf_slim.training.training": """add_gradients_summaries clip_gradient_norms
        clip_gradient_norms_fn create_train_op multiply_gradients train""",
    "tf_slim.training.evaluation": """StopAfterNEvalsHook SummaryAtEndHook checkpoints_iterator
        evaluate_once evaluate_repeatedly get_or_create_eval_step wait_for_new_checkpoint""",
    ".bucketing": "bucket bucket_by_sequence_length",
    ".hparams": "HParams parse_values",
}
TPU = {
    f"{V1}.tpu": """CrossShardOptimizer batch_parallel bfloat16_scope core cross_replica_sum
        initialize_system outside_compilation replicate rewrite shard shutdown_system""",
    f"{V1}.tpu.experimental": "DeviceAssignment Topology",
    f"{CORE}.tpu.tpu_feed": "InfeedQueue",
    f"{CORE}.tpu.training_loop": "repeat while_loop",
    f"{ESTIMATOR}.tpu.tpu_config": "InputPipelineConfig RunConfig TPUConfig",
    f"{ESTIMATOR}.tpu.tpu_estimator": "TPUEstimator TPUEstimatorSpec export_estimator_savedmodel",
}
METRICS = {
    "tf_slim.metrics": "*",
    V1: "confusion_matrix",
    f"{V1}.sets": "set_difference set_intersection set_size set_union",
}
CLUSTER_RESOLVER = {
    f"{V1}.distribute.cluster_resolver": """ClusterResolver GCEClusterResolver
        KubernetesClusterResolver SimpleClusterResolver SlurmClusterResolver
        TFConfigClusterResolver TPUClusterResolver UnionClusterResolver=UnionResolver""",
}
EAGER = {
    V1: """GradientTape TensorSpec custom_gradient enable_eager_execution executing_eagerly
        function defun=function in_eager_mode=executing_eagerly make_template
        py_func=py_function""",
    f"{V1}.train": "Checkpoint",
    f"{CORE}.eager.backprop": """gradients_function implicit_gradients=implicit_grad
        implicit_value_and_gradients=implicit_val_and_grad
        value_and_gradients_function=val_and_grad_function""",
    f"{CORE}.eager.context": "num_gpus",
    f"{CORE}.ops.resource_variable_ops": "Variable=ResourceVariable",
    f"{CORE}.ops.variable_scope": "EagerVariableStore",
}
PREPROCESSING = {".vocabulary": "CategoricalVocabulary VocabularyProcessor tokenizer"}
LEARN = {
    "": {".learn": "ModeKeys"},
    ".datasets": {".learn": "load_dataset"},
    ".datasets.base": {"monitrain.tf1.mnist": "Datasets maybe_download"},
    ".datasets.mnist": {"monitrain.tf1.mnist": "*"},
    ".preprocessing": PREPROCESSING,
    ".preprocessing.categorical_vocabulary": PREPROCESSING,
    ".preprocessing.text": PREPROCESSING,
}


def _files(package: str, names: str, sources: Sources) -> dict[str, Sources]:
    """The files that defined a public module. Each offers all of that module's names."""
    return {f"{package}.{name}": sources for name in names.split()}


def _moved(package: str, names: str, new_package: str) -> dict[str, Sources]:
    """Files that live on, whole, in another package."""
    return {f"{package}.{name}": {f"{new_package}.{name}": "*"} for name in names.split()}


_NETS = """alexnet inception inception_v1 inception_v2 inception_v3 overfeat resnet_utils resnet_v1
    resnet_v2 vgg"""

_KERAS_ROOTS = ("keras", "keras.api.keras", "keras.python.keras")
_KERAS = """activations backend callbacks constraints initializers layers losses metrics models
    optimizers preprocessing preprocessing.image preprocessing.sequence preprocessing.text
    regularizers utils"""

# These import, so that a program fails only if it reaches a name inside one.
_ABSENT = """batching bayesflow boosted_trees cloud constrained_optimization copy_graph cudnn_rnn
    cudnn_rnn.python.layers.cudnn_rnn cudnn_rnn.python.ops.cudnn_rnn_ops distributions.bijectors
    factorization feature_column ffmpeg gan graph_editor grid_rnn integrate kernel_methods
    linear_optimizer memory_stats mixed_precision model_pruning quantize resampler sparsemax
    tensor_forest tfprof timeseries"""

MODULES: dict[str, Sources] = {
    **{name: {} for name in _ABSENT.split()},
    "autograph": {f"{CORE}.autograph.impl.api": "convert do_not_convert to_code to_graph"},
    "checkpoint": {f"{V1}.train": "CheckpointManager"},
    "cluster_resolver": CLUSTER_RESOLVER,
    "compiler.jit": {f"{V1}.xla.experimental": "experimental_jit_scope=jit_scope"},
    "compiler.xla": {f"{V1}.xla.experimental": "compile"},
    "crf": CRF,
    "crf.python.ops.crf": CRF,
    "data": DATA,
    **_files("data.python.ops", "batching grouping interleave_ops shuffle_ops sliding", DATA),
    "deprecated": {
        f"{CORE}.ops.logging_ops": """audio_summary histogram_summary image_summary
            merge_all_summaries merge_summary scalar_summary""",
    },
    "distribute": {
        f"{V1}.distribute": """CrossDeviceOps DistributionStrategy=Strategy OneDeviceStrategy
            ReplicaContext get_loss_reduction get_replica_context get_strategy has_strategy
            in_cross_replica_context""",
        f"{CORE}.distribute.cross_device_ops": "AllReduceCrossDeviceOps",
        ".distribute": "MirroredStrategy",
    },
    "distributions": DISTRIBUTIONS,
    "eager": EAGER,
    "eager.python.tfe": EAGER,
    "estimator": {
        f"{ESTIMATOR}.early_stopping": """make_early_stopping_hook read_eval_metrics
            stop_if_higher_hook stop_if_lower_hook stop_if_no_decrease_hook
            stop_if_no_increase_hook""",
        f"{ESTIMATOR}.extenders": "add_metrics",
        f"{ESTIMATOR}.hooks.hooks": "InMemoryEvaluatorHook make_stop_at_checkpoint_step_hook",
        ".heads": "binary_classification_head multi_class_head regression_head",
        ".optimizers": "clip_gradients_by_norm",
    },
    "framework": FRAMEWORK,
    "framework.nest": {f"{CORE}.util.nest": "* is_sequence=is_nested"},
    "framework.python.framework.checkpoint_utils": FRAMEWORK,
    "framework.python.ops": FRAMEWORK,
    "framework.python.ops.audio_ops": {f"{CORE}.ops.gen_audio_ops": "*"},
    **_moved("framework.python.ops", "arg_scope variables", "tf_slim.ops"),
    "image": {
        ".image": """angles_to_projective_transforms compose_transforms flat_transforms_to_matrices
            matrices_to_flat_transforms rotate transform translate
            translations_to_projective_transforms""",
    },
    **{root: {f"{V1}.keras": "*"} for root in _KERAS_ROOTS},
    **{
        f"{root}.{name}": {f"{V1}.keras.{name}": "*"}
        for root in _KERAS_ROOTS
        for name in _KERAS.split()
    },
    "layers": LAYERS,
    "layers.python.layers": LAYERS,
    "layers.python.layers.embedding_ops": LAYERS,
    **_moved(
        "layers.python.layers",
        "initializers layers normalization optimizers regularizers rev_block_lib summaries utils",
        "tf_slim.layers",
    ),
    **{root + path: LEARN[path] for root in ("learn", "learn.python.learn") for path in LEARN},
    "legacy_seq2seq": LEGACY_SEQ2SEQ,
    "legacy_seq2seq.python.ops.seq2seq": LEGACY_SEQ2SEQ,
    "lookup": LOOKUP,
    "lookup.lookup_ops": LOOKUP,
    "losses": {"tf_slim.losses": "*"},
    "losses.metric_learning": {"tf_slim.losses.metric_learning": "*"},
    "losses.python.losses.loss_ops": {"tf_slim.losses.loss_ops": "*"},
    "losses.python.metric_learning.metric_loss_ops": {"tf_slim.losses.metric_learning": "*"},
    "metrics": METRICS,
    **_files("metrics.python.ops", "metric_ops set_ops", METRICS),
    "nccl": {f"{CORE}.ops.nccl_ops": "all_max all_min all_prod all_sum broadcast reduce_sum"},
    "nn": {f"{V1}.nn": "conv1d_transpose", f"{CORE}.ops.nn_ops": "nth_element"},
    "opt": OPT,
    **_files(
        "opt.python.training",
        """external_optimizer lazy_adam_optimizer moving_average_optimizer nadam_optimizer
        weight_decay_optimizers""",
        OPT,
    ),
    "predictor": {".predictor": "from_estimator from_saved_model"},
    "rnn": RNN,
    **_files(
        "rnn.python.ops",
        "core_rnn core_rnn_cell core_rnn_cell_impl fused_rnn_cell gru_ops lstm_ops rnn rnn_cell",
        RNN,
    ),
    "seq2seq": SEQ2SEQ,
    **_files(
        "seq2seq.python.ops",
        "attention_wrapper basic_decoder beam_search_decoder beam_search_ops decoder helper loss",
        SEQ2SEQ,
    ),
    "signal": {
        f"{V1}.signal": """frame hamming_window hann_window inverse_stft inverse_stft_window_fn
            linear_to_mel_weight_matrix mfccs_from_log_mel_spectrograms overlap_and_add stft""",
    },
    "slim": {"tf_slim": "*", **LAYERS},
    **_moved("slim.nets", _NETS, "tf_slim.nets"),
    **_moved("slim.python.slim.nets", _NETS, "tf_slim.nets"),
    **_moved("slim.python.slim", "evaluation learning model_analyzer queues summaries", "tf_slim"),
    **_moved(
        "slim.python.slim.data",
        """data_decoder data_provider dataset dataset_data_provider parallel_reader prefetch_queue
        tfexample_decoder""",
        "tf_slim.data",
    ),
    "staging": {f"{CORE}.ops.data_flow_ops": "StagingArea"},
    "stateless": {
        f"{V1}.random": """stateless_multinomial stateless_random_normal=stateless_normal
            stateless_random_uniform=stateless_uniform stateless_truncated_normal""",
    },
    "summary": {
        f"{CORE}.ops.summary_ops_v2": """SummaryWriter all_summary_ops=all_v2_summary_ops
            always_record_summaries audio create_file_writer create_summary_file_writer eval_dir
            flush generic histogram image import_event initialize never_record_summaries
            record_summaries_every_n_global_steps scalar should_record_summaries
            summary_writer_initializer_op""",
    },
    "tensorboard.plugins.projector": {"tensorboard.plugins.projector": "*"},
    "tpu": TPU,
    "tpu.python.ops.tpu_ops": {f"{CORE}.tpu.ops.tpu_ops": "*"},
    **_moved(
        "tpu.python.tpu",
        """bfloat16 device_assignment tensor_tracer topology tpu tpu_feed tpu_function
        tpu_optimizer training_loop""",
        f"{CORE}.tpu",
    ),
    **_moved(
        "tpu.python.tpu",
        "error_handling tpu_config tpu_context tpu_estimator util",
        f"{ESTIMATOR}.tpu",
    ),
    "training": TRAINING,
    **_files("training.python.training", "bucket_ops evaluation hparam training", TRAINING),
    "util": {V1: "constant_value=get_static_value make_ndarray make_tensor_proto"},
}
