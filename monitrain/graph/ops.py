"""Facts about op types. They come from TensorFlow's op registry wherever it has them."""

import functools
import re
from typing import Any

import tensorflow as tf

from monitrain._tf.graph import is_registered_read_only, op_def

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
REF_VARIABLES = frozenset({"Variable", "VariableV2"})
VARIABLES = REF_VARIABLES | {"VarHandleOp"}
ITERATORS = frozenset({"Iterator", "IteratorV2", "OneShotIterator"})
PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})

BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
LOOPS = frozenset({"While", "StatelessWhile"})
PLAIN_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
CALLS = BRANCHES | LOOPS | PLAIN_CALLS

# The parts of v1 conds and loops.
ENTERS = frozenset({"Enter", "RefEnter"})
EXITS = frozenset({"Exit", "RefExit"})
SWITCHES = frozenset({"Switch", "RefSwitch"})
MERGES = frozenset({"Merge", "RefMerge"})
BACK_EDGES = frozenset({"NextIteration", "RefNextIteration"})

# These pass an input on unchanged.
CARRIERS = frozenset(
    {"Identity", "RefIdentity", "IdentityN", "PlaceholderWithDefault", "RefSelect"}
).union(ENTERS, EXITS, SWITCHES, MERGES, BACK_EDGES)

# The registry says that an op takes a handle, but not to what kind of resource.
_TABLE = re.compile("LookupTable|InitializeTable|HashTable")
_OTHER_RESOURCE = re.compile(
    "Queue|Iterator|Dataset|Reader|Barrier|Accumulator|Mutex|Collective|Summary|ImportEvent|"
    "StatsAggregator|SeedGenerator|MemoryCache"
)
_WITHIN_ONE_RUN = re.compile("TensorArray|Stack(Push|Pop|Close|V2|$)|(Destroy)?TemporaryVariable")
# Ops that only look at their resource, beyond those that TensorFlow registers as read-only.
_LOOKS = re.compile(
    "(VarIsInitializedOp|IsVariableInitialized|DisableCopyOnRead|DebugGradientRefIdentity|"
    "LookupTable(Find|Size|Export)|Queue(Size|IsClosed)|Barrier.*Size|.*NumAccumulated|"
    "Reader(Num.*|SerializeState)|SerializeIterator|.*Iterator(ToStringHandle|GetDevice))(V2)?"
)
_INPUT = re.compile(
    "(MultiDevice)?IteratorGetNext|QueueDequeue|ReaderRead|(Ordered)?(Map)?Unstage|RecordInput|"
    "BarrierTakeMany"
)
_STAGING = re.compile(
    "(Ordered)?(Map)?(Stage|Unstage(NoKey)?)|(Stage|(Ordered)?Map)(Peek|(Incomplete)?Size|Clear)"
)
_WAITS = re.compile(
    "Queue|Iterator|Dataset|Reader|RecordInput|Stage|Unstage|Map(Peek|Size)|Barrier|Accumulator|"
    "Mutex|PyFunc|Collective|Nccl|Horovod|Send|Recv|RemoteCall|BatchFunction"
)
_OPTIMIZER_UPDATE = re.compile("(Resource)?(Sparse)?Apply")
# These have seeds, and draw nothing when they run.
_SEEDED_ONLY = re.compile("RandomShuffleQueue|CudnnRNNBackprop|AllCandidateSampler")


def is_handle(tensor: tf.Tensor) -> bool:
    """Whether `tensor` is a resource handle or a reference, through which state can be changed."""
    return tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype


def is_handle_argument(argument: Any) -> bool:
    """Whether an `OpDef`'s argument is declared as a resource or a reference."""
    return argument.is_ref or argument.type == tf.resource.as_datatype_enum


@functools.cache
def changes_resource(op_type: str) -> bool:
    """Whether ops of this type change a variable, table, iterator, queue or other lasting resource.

    An op that takes a handle is taken to change it unless known not to, so custom ops count.
    """
    definition = op_def(op_type)
    if definition is None or not any(map(is_handle_argument, definition.input_arg)):
        return False
    looks = op_type in CARRIERS or is_registered_read_only(op_type) or _LOOKS.fullmatch(op_type)
    return not (looks or lasts_one_run(op_type))


@functools.cache
def is_write(op_type: str) -> bool:
    """Whether ops of this type change the variables that they are given."""
    return changes_resource(op_type) and not (is_table(op_type) or _OTHER_RESOURCE.search(op_type))


def is_table(op_type: str) -> bool:
    """Whether ops of this type make or use a lookup table."""
    return bool(_TABLE.search(op_type))


@functools.cache
def is_staging(op_type: str) -> bool:
    """Whether ops of this type use a staging area, which they find by name and not by a handle."""
    return bool(_STAGING.fullmatch(op_type))


def changes_staging_area(op_type: str) -> bool:
    return is_staging(op_type) and not op_type.endswith(("Peek", "Size"))


def lasts_one_run(op_type: str) -> bool:
    """Whether this type makes or uses a resource that ends with the run, like a TensorArray."""
    return bool(_WITHIN_ONE_RUN.match(op_type))


def is_optimizer_update(op_type: str) -> bool:
    """Whether this is one of TensorFlow's optimiser kernels, such as `ResourceApplyAdam`."""
    return bool(_OPTIMIZER_UPDATE.match(op_type))


def is_input(op_type: str) -> bool:
    """Whether ops of this type use up input from an iterator, queue, reader or staging area."""
    return bool(_INPUT.match(op_type))


def may_wait(op_type: str) -> bool:
    """Whether ops of this type can block on another thread or process."""
    return bool(_WAITS.search(op_type))


@functools.cache
def is_random_type(op_type: str) -> bool:
    """Whether ops of this type keep a random generator in their kernel, where no checkpoint is."""
    definition = op_def(op_type)
    if definition is None or not definition.is_stateful or _SEEDED_ONLY.match(op_type):
        return False
    return any(attr.name == "seed2" for attr in definition.attr)


def is_random(node: Any) -> bool:
    """Whether each run of this `NodeDef` advances the generator in its kernel."""
    if node.op.startswith("CudnnRNN") and not node.attr["dropout"].f:
        return False
    return is_random_type(node.op)


@functools.cache
def takes_functions(op_type: str) -> bool:
    """Whether ops of this type name functions, or are a call of a `Defun`."""
    definition = op_def(op_type)
    return definition is None or any("func" in attr.type for attr in definition.attr)
