"""The part of a training graph that computes its outputs, copied into a graph of its own."""

import uuid
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from monitrain._tf.graph import function_def
from monitrain._tf.model import tensor_info
from monitrain.errors import UsageError
from monitrain.graph import called_functions, inner_nodes, op_of, source_line, upstream
from monitrain.model import Model

v1 = tf.compat.v1
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_INPUT_OPS = ("Iterator", "QueueDequeue", "ReaderRead")
_VARIABLE_OPS = {"VarHandleOp", "VariableV2"}
_TRAINING_ATTRS = ("_class", "_gradient_op_type")


class ServingGraph:
    """A graph with only what `model.outputs` need, and the values of its variables.

    Attributes:
        graph: The copy.
        signature: A `SignatureDef` that names its inputs and outputs.
        values: What to feed when its variables are initialised.
        setup: Fills its lookup tables.
    """

    def __init__(
        self, model: Model, session: tf.compat.v1.Session, feeds: Mapping[Any, Any]
    ) -> None:
        if not model.outputs:
            raise UsageError(
                'There is nothing to export. Give the Model outputs={"logits": logits}.'
            )
        source = model.graph
        constants = {source.as_graph_element(key): value for key, value in feeds.items()}
        if model.training is not None:
            constants[model.training] = False
        outputs = _map(source.as_graph_element, dict(model.outputs))
        fetches = _flat(outputs)
        cut = {*constants, *_flat(dict(model.inputs))}
        needed = upstream(fetches, cut)
        setup = [
            op_of(initializer)
            for initializer in source.get_collection(v1.GraphKeys.TABLE_INITIALIZERS)
            if _handles(upstream([initializer], cut)) & _handles(needed)
        ]
        ops = upstream([*fetches, *setup], cut)
        used = {*fetches, *(tensor for op in ops for tensor in op.inputs)}
        known = source.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
        known += source.get_collection(v1.GraphKeys.LOCAL_VARIABLES)
        variables = [variable for variable in known if variable.op in ops]
        _require_portable(ops.keys() - {variable.op for variable in variables})
        tables = {
            table.op.resource_handle: [spec.tensor for spec in table.specs]
            for table in source.get_collection(v1.GraphKeys.SAVEABLE_OBJECTS)
            if getattr(table.op, "resource_handle", None) in used
        }
        assets = [t for t in source.get_collection(v1.GraphKeys.ASSET_FILEPATHS) if t.op in ops]
        values, contents = session.run([variables, list(tables.values())])

        with tf.Graph().as_default() as self.graph:
            given: dict[tf.Tensor, tf.Tensor] = {}
            inputs = {}
            for name, part in model.inputs.items():
                if any(tensor in used and tensor not in constants for tensor in _flat(part)):
                    inputs[name] = _map(_placeholder_like, part)
                    given.update(zip(_flat(part), _flat(inputs[name]), strict=True))
            for tensor, value in constants.items():
                if tensor in used:
                    given[tensor] = tf.constant(value, tensor.dtype)
            self.values = {}
            for variable, value in zip(variables, values, strict=True):
                given[variable.op.outputs[0]], initial = _variable_like(variable, value, ops)
                self.values[initial] = value
            copied = _copy(ops, given, [*fetches, *setup, *tables, *assets])
            fills = [
                tf.raw_ops.LookupTableImportV2(table_handle=copied[table], keys=keys, values=items)
                for table, (keys, items) in zip(tables, contents, strict=True)
            ]
            self.setup = tf.group([copied[op] for op in setup], fills)
            self._assets = [copied[tensor] for tensor in assets]
            results = _map(lambda tensor: tf.identity(copied[tensor]), outputs)
            self.signature = v1.saved_model.build_signature_def(
                {name: tensor_info(part) for name, part in inputs.items()},
                {name: tensor_info(part) for name, part in results.items()},
                tf.saved_model.PREDICT_METHOD_NAME,
            )

    def save(self, directory: str) -> None:
        builder = v1.saved_model.Builder(directory)
        with self.graph.as_default(), v1.Session() as session:
            session.run(v1.global_variables_initializer(), self.values)
            builder.add_meta_graph_and_variables(
                session,
                [tf.saved_model.SERVING],
                {tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY: self.signature},
                assets_collection=self._assets,
                main_op=self.setup,
                strip_default_attrs=True,
            )
        builder.save()


def _flat(structure: Any) -> list[tf.Tensor]:
    return tf.nest.flatten(structure, expand_composites=True)


def _map(function: Any, structure: Any) -> Any:
    return tf.nest.map_structure(function, structure, expand_composites=True)


def _handles(ops: Collection[tf.Operation]) -> set[tf.Operation]:
    return {op for op in ops if "HashTable" in op.type}


def _require_portable(ops: Collection[tf.Operation]) -> None:
    """Refuse, all at once, the ops that could not run in another process."""
    problems = []
    for op in ops:
        if op.type == "Placeholder":
            problem = "has no value. Add it to Model.inputs, or give it a default"
        elif op.type.startswith(_INPUT_OPS) and op.outputs[0].dtype != tf.resource:
            problem = "reads the training data. Add the tensors it gives to Model.inputs"
        elif op.type in _VARIABLE_OPS:
            problem = "is a variable in no collection. Add it to GLOBAL_VARIABLES"
        elif not _PYTHON_OPS.isdisjoint([op.type, *(node.op for node in inner_nodes(op))]):
            problem = "calls Python, which a SavedModel cannot hold. Use TensorFlow ops"
        else:
            continue
        line = source_line(op)
        problems.append(f"  {op.name}{f' ({line})' if line else ''} {problem}.")
    if problems:
        raise UsageError("\n".join(["The model's outputs cannot be exported.", *sorted(problems)]))


def _placeholder_like(tensor: tf.Tensor) -> tf.Tensor:
    return v1.placeholder(tensor.dtype, tensor.shape, name=tensor.op.name)


def _variable_like(
    variable: tf.Variable, value: Any, ops: Collection[tf.Operation]
) -> tuple[tf.Tensor, tf.Tensor]:
    """A new variable: what stands for the old one's tensor, and where its value is fed."""
    old = variable.op.outputs[0]
    users = [op for op in old.consumers() if op in ops]
    # TensorFlow 2 loads resource variables best, so a ref is kept only for ops that need one.
    needs_ref = any(argument.is_ref for op in users for argument in op.op_def.input_arg)
    dtype = variable.dtype.base_dtype
    shape = getattr(value, "shape", ())
    new = v1.Variable(
        lambda: v1.placeholder_with_default(tf.zeros(shape, dtype), shape),
        name=variable.op.name,
        trainable=variable.trainable,
        use_resource=not needs_ref,
    )
    is_same_kind = needs_ref or old.dtype == tf.resource
    return new.op.outputs[0] if is_same_kind else new.read_value(), new.initial_value


def _copy(
    ops: Collection[tf.Operation], given: Mapping[tf.Tensor, tf.Tensor], wanted: list[Any]
) -> dict[Any, Any]:
    """Copy `ops` into the default graph, reading from `given`. Maps `wanted` to their copies."""
    kept = {op.name: op for op in ops if op.type not in _VARIABLE_OPS}
    definition = v1.GraphDef()
    for op in kept.values():
        node = definition.node.add()
        node.CopyFrom(op.node_def)
        data = [tensor.name for tensor in op.inputs]
        node.input[:] = data + [f"^{c.name}" for c in op.control_inputs if c.name in kept]
        _strip(node)
        if "HashTable" in node.op:
            # Tables with one name would be one table, for two exports loaded in one process.
            node.attr["shared_name"].s = uuid.uuid4().hex.encode()
    source = wanted[0].graph
    definition.versions.CopyFrom(source.graph_def_versions)
    names = list(dict.fromkeys(name for node in definition.node for name in called_functions(node)))
    for name in names:
        function = definition.library.function.add()
        function.CopyFrom(function_def(source, name))
        for node in function.node_def:
            _strip(node)
            names += [callee for callee in called_functions(node) if callee not in names]
    read = {tensor for op in kept.values() for tensor in op.inputs}
    inside = [part for part in wanted if part not in given]
    copies = tf.import_graph_def(
        definition,
        input_map={old.name: new for old, new in given.items() if old in read},
        return_elements=[part.name for part in inside],
        name="serving",
    )
    return {**given, **dict(zip(inside, copies, strict=True))}


def _strip(node: Any) -> None:
    node.device = ""
    for attr in _TRAINING_ATTRS:
        node.attr.pop(attr, None)
