"""The part of a training graph that computes its outputs, copied into a graph of its own."""

import functools
import uuid
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from monitrain._tf.model import tensor_info
from monitrain.errors import UsageError
from monitrain.graph import (
    PLACEHOLDERS,
    PYTHON_OPS,
    VARIABLES,
    copy_ops,
    is_table,
    name_and_line,
    op_of,
    op_types,
    plain_variables,
    reads_input,
    state_read,
    state_written,
    unplace,
    upstream,
)
from monitrain.model import Model

v1 = tf.compat.v1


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
        outputs = {k: source.as_graph_element(t) for k, t in _dense_parts(model.outputs).items()}
        fetches = list(outputs.values())
        cut = {*constants, *_flat(dict(model.inputs))}
        state = state_read(upstream(fetches, cut))
        setup = [
            op_of(initializer)
            for initializer in source.get_collection(v1.GraphKeys.TABLE_INITIALIZERS)
            if state_written(upstream([initializer], cut)) & state
        ]
        ops = upstream([*fetches, *setup], cut)
        used = {*fetches, *(tensor for op in ops for tensor in op.inputs)}
        variables = [variable for variable in plain_variables(source) if variable.op in ops]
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
            needed = used - constants.keys()
            wanted = {k: part for k, part in model.inputs.items() if needed & set(_flat(part))}
            inputs = _dense_parts(wanted)
            for tensor in inputs.values():
                given[tensor] = v1.placeholder(tensor.dtype, tensor.shape, name=tensor.op.name)
            inputs = {name: given[tensor] for name, tensor in inputs.items()}
            for tensor, value in constants.items():
                if tensor in used:
                    given[tensor] = tf.constant(value, tensor.dtype)
            self.values = {}
            for variable, value in zip(variables, values, strict=True):
                given[variable.op.outputs[0]], initial = _variable_like(variable, value, ops)
                self.values[initial] = value
            with tf.name_scope("serving"):
                kept = [op for op in ops if op.type not in VARIABLES]
                copied = copy_ops(
                    kept, given, edit=functools.partial(_for_serving, uuid.uuid4().hex)
                )
            fills = [
                tf.raw_ops.LookupTableImportV2(table_handle=copied[table], keys=keys, values=items)
                for table, (keys, items) in zip(tables, contents, strict=True)
            ]
            self.setup = tf.group([copied[op] for op in setup], fills)
            self._assets = [copied[tensor] for tensor in assets]
            results = {name: tf.identity(copied[tensor]) for name, tensor in outputs.items()}
            self.signature = v1.saved_model.build_signature_def(
                {name: tensor_info(part) for name, part in inputs.items()},
                {name: tensor_info(part) for name, part in results.items()},
                tf.saved_model.PREDICT_METHOD_NAME,
            )

    def save(self, directory: str, session_config: tf.compat.v1.ConfigProto | None = None) -> None:
        builder = v1.saved_model.Builder(directory)
        with self.graph.as_default(), v1.Session(config=session_config) as session:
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


def _dense_parts(named: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    """Each value as plain tensors, which is all that TensorFlow Serving can feed and fetch."""
    dense: dict[str, tf.Tensor] = {}
    for name, value in named.items():
        for suffix, tensor in _suffixed(value).items():
            if name + suffix in dense:
                raise UsageError(
                    f"Two tensors would be exported as {name + suffix!r}, because a sparse or "
                    "ragged one is exported as its parts. Rename one of them in the Model."
                )
            dense[name + suffix] = tensor
    return dense


def _suffixed(value: Any) -> dict[str, tf.Tensor]:
    if isinstance(value, tf.SparseTensor):
        return {f"_{part}": getattr(value, part) for part in ("indices", "values", "dense_shape")}
    if isinstance(value, tf.RaggedTensor):
        splits = value.nested_row_splits
        numbers = [f"_{level}" for level in range(len(splits))] if len(splits) > 1 else [""]
        levels = {f"_row_splits{n}": split for n, split in zip(numbers, splits, strict=True)}
        return {"_values": value.flat_values, **levels}
    parts = [value] if isinstance(value, tf.Variable) else _flat(value)
    return {f"_component_{i}" if len(parts) > 1 else "": part for i, part in enumerate(parts)}


def _require_portable(ops: Collection[tf.Operation]) -> None:
    """Refuse, all at once, the ops that could not run in another process."""
    problems = []
    for op in ops:
        if op.type in PLACEHOLDERS:
            problem = "has no value. Add it to Model.inputs, or give it a default"
        elif reads_input(op):
            problem = "reads the training data. Add the tensors it gives to Model.inputs"
        elif op.type in VARIABLES:
            problem = "is a variable in no collection. Add it to GLOBAL_VARIABLES"
        elif not PYTHON_OPS.isdisjoint(op_types([op])):
            problem = "calls Python, which a SavedModel cannot hold. Use TensorFlow ops"
        else:
            continue
        problems.append(f"  {name_and_line(op)} {problem}.")
    if problems:
        raise UsageError("\n".join(["The model's outputs cannot be exported.", *sorted(problems)]))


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


def _for_serving(export_id: str, node: Any) -> None:
    """Drop from a `NodeDef` what ties it to the training process."""
    unplace(node)
    node.attr.pop("_gradient_op_type", None)
    if is_table(node.op) and "shared_name" in node.attr:
        # Tables with one name would be one table, for two exports loaded in one process.
        name = node.attr["shared_name"].s or node.name.encode()
        node.attr["shared_name"].s = export_id.encode() + b"_" + name
