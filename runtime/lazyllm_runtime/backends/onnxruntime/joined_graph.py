"""Join a bundle's layers and head into one graph, so that one session and thread pool run any layers in one call.

Three things change on the way, and none changes a result:

- Attention takes a batch of sequences: see native_attention.py and padded_attention.py. For recurrent layers, see
  recurrences.py.
- What every layer derives from the positions alone, such as rotary angles, is computed once.
- The boundary between layers moves back to just after attention. What follows it, the MLP, treats each row alone, so it
  can wait: it has a gate of its own, and runs just before the next layer, or the head, for the rows that get there.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from lazyllm_plugins.panels import has_faster_stock_matmuls
from lazyllm_runtime.backends.onnxruntime.gates import CACHES, gate_name, input_name, output_name, queries_key
from lazyllm_runtime.backends.onnxruntime.integer_matmuls import use_integer_matmuls
from lazyllm_runtime.backends.onnxruntime.native_attention import NativeAttention, domains
from lazyllm_runtime.backends.onnxruntime.native_experts import EXPERT_NODES, use_native_experts
from lazyllm_runtime.backends.onnxruntime.nodes import add_prefix, names_read, names_written, needed_for, substitute
from lazyllm_runtime.backends.onnxruntime.packed_matmuls import pack_matmuls
from lazyllm_runtime.backends.onnxruntime.padded_attention import PaddedAttention
from lazyllm_runtime.backends.onnxruntime.recurrences import Recurrences, StoredRecurrences
from lazyllm_runtime.bundle.manifest import Manifest

HEAD_NODE = "gives_logits"
"""The only node with a name, by which a trace shows that the head ran."""
_ROW_INPUTS = "states", "rows", "positions"


def join(
    layers: Sequence[ModelProto],
    head: ModelProto,
    manifest: Manifest,
    attention: NativeAttention | PaddedAttention,
    native: bool,
    recurrences: Recurrences | None = None,
) -> ModelProto:
    """The graphs are taken apart. `native` is whether the session will have our operators."""
    types, recurrences = _types(layers[0].graph), recurrences or StoredRecurrences(manifest)
    state = types["states"].tensor_type
    types["hidden"] = helper.make_tensor_type_proto(state.elem_type, [1, "count", state.shape.dim[1].dim_value])
    types["logits"] = head.graph.output[0].type
    attending = manifest.attending(range(len(layers)))
    queries = {queries_key(manifest, index): _types(layers[index].graph)["queries"] for index in attending}
    types |= queries
    inputs = [helper.make_value_info(name, types[name]) for name in _ROW_INPUTS]
    inputs += [*attention.inputs(), *recurrences.inputs()]
    common = [value.name for value in inputs]
    inputs += (helper.make_value_info(name, types[name]) for name in (*queries, "logits"))
    outputs: list[ValueInfoProto] = []
    nodes, shared = _gather_as_batch("hidden"), _Shared()
    latest = {name: name for name in ("hidden", *queries, "logits")}
    weights: dict[str, TensorProto] = {}

    def add_gate(gate: int, part: _Part, computed: Mapping[str, str]) -> None:
        body = shared.take_from(part.reading(latest["hidden"]), weights)
        results, kinds = [output_name(gate, name) for name in computed], [types[name] for name in computed]
        unchanged = [latest[name] for name in computed]
        nodes.append(_gate(gate_name(gate), body, list(computed.values()), unchanged, results, kinds, weights))
        inputs.append(helper.make_tensor_value_info(gate_name(gate), TensorProto.BOOL, [1]))
        outputs.extend(map(helper.make_value_info, results, kinds))
        latest.update(zip(computed, results, strict=True))

    for index, layer in enumerate(layers):
        prefix, attends = input_name(index, ""), index in attending
        carried = CACHES if attends else recurrences.carried
        for name in carried:
            types[name] = _types(layer.graph)[name]
            types[name].tensor_type.shape.dim[0].dim_param = "lanes" if attends else prefix + "sequences"
            if attends and isinstance(attention, NativeAttention):
                types[name].tensor_type.shape.dim[3].dim_param = prefix + "row_width"
        if not (native and manifest.runs_as == "int4" and manifest.dtype == "float32") or has_faster_stock_matmuls():
            pack_matmuls(layer.graph)  # Otherwise native_matmuls.py does more.
        use_integer_matmuls(layer.graph, native)
        if native and manifest.dtype == "float32":
            use_native_experts(layer.graph)
        (attention if attends else recurrences).replace_stored(layer.graph, index)
        add_prefix(layer.graph, prefix, common)
        weights |= {tensor.name: tensor for tensor in layer.graph.initializer}
        written = {queries_key(manifest, index): prefix + "queries"} if attends else {}
        written |= {name: f"{prefix}{name}_out" for name in carried}
        first, rest = _split(layer.graph, prefix, types["hidden"], written.values())
        latest |= {name: prefix + name for name in carried}
        inputs += (helper.make_value_info(prefix + name, types[name]) for name in carried)
        add_gate(2 * index, first, {"hidden": first.result, **written})
        if rest.nodes:
            add_gate(2 * index + 1, rest, {"hidden": rest.result})

    prefix = input_name(len(layers), "")
    use_integer_matmuls(head.graph, native)
    add_prefix(head.graph, prefix, common)
    weights |= {tensor.name: tensor for tensor in head.graph.initializer}
    source, logits = _batch_of(head.graph, prefix), prefix + "logits"
    next(node for node in head.graph.node if logits in node.output).name = HEAD_NODE
    add_gate(
        2 * len(layers), _Part(needed_for([logits], head.graph.node, source)[0], source, logits), {"logits": logits}
    )

    # Large weights stay outside the branches: ONNX Runtime never frees a branch's own after it has repacked them.
    joined = _graph([*shared.nodes, *nodes], inputs, outputs, weights | shared.constants)
    opsets = {opset.domain: opset for source in (head, *layers) for opset in source.opset_import}
    opsets |= {domain: helper.make_opsetid(domain, 1) for domain in domains(manifest).values()}
    functions = {function.name: function for layer in layers for function in layer.functions}
    return helper.make_model(
        joined, ir_version=head.ir_version, opset_imports=list(opsets.values()), functions=list(functions.values())
    )


def _types(graph: GraphProto) -> dict[str, TypeProto]:
    return {value.name: value.type for value in (*graph.input, *graph.output)}


def _gate(
    runs: str,
    body: Sequence[NodeProto],
    computed: Sequence[str],
    unchanged: Sequence[str],
    results: Sequence[str],
    kinds: Sequence[TypeProto],
    weights: Mapping[str, TensorProto],
) -> NodeProto:
    """The results are `computed` by `body` if it runs, and otherwise `unchanged`."""
    skipped = [helper.make_node("Identity", [name], [f"{runs}/same/{name}"]) for name in unchanged]
    running = _graph(body, [], map(helper.make_value_info, computed, kinds), _inline(weights))
    skipping = _graph(skipped, [], map(helper.make_value_info, names_written(skipped), kinds), {})
    return helper.make_node("If", [runs], results, then_branch=running, else_branch=skipping)


@dataclass(frozen=True)
class _Part:
    """Nodes from the states `source` to the states `result`, both [1, count, hidden_size]."""

    nodes: list[NodeProto]
    source: str
    result: str

    def reading(self, source: str) -> list[NodeProto]:
        substitute(self.nodes, {self.source: source})
        return self.nodes


def _split(graph: GraphProto, prefix: str, state: TypeProto, written_early: Iterable[str]) -> tuple[_Part, _Part]:
    """At the first state that is all that the rest of the layer needs. If only the last is, the rest is empty."""
    source, stored = _batch_of(graph, prefix), {tensor.name for tensor in graph.initializer}
    states = {value.name for value in graph.value_info if _layout(value.type) == _layout(state)}
    (last,) = (node for node in graph.node if prefix + "hidden" in node.output)
    if last.op_type == "Gather" and last.input[0] in states:
        result = last.input[0]
    else:
        result = prefix + "batch/result"
        graph.node.append(helper.make_node("Unsqueeze", [prefix + "hidden", prefix + "batch/axis"], [result]))
    if any(node.op_type in EXPERT_NODES for node in graph.node):
        stored.add("rows")  # Experts flatten the states, and read their number here to restore them.
    boundary = next(
        name
        for name in names_written(graph.node)
        if name == result or (name in states and needed_for([result], graph.node, name)[1] - stored == {name})
    )
    first, _ = needed_for([boundary, *written_early], graph.node, source)
    rest, _ = needed_for([result], graph.node, boundary)
    return _Part(first, source, boundary), _Part(deepcopy(rest), boundary, result)  # They may share nodes.


def _batch_of(graph: GraphProto, prefix: str) -> str:
    """Make the graph read its rows as a batch of one, as the checkpoint's own code does, and return its name."""
    batch, axis = prefix + "batch", prefix + "batch/axis"
    (gather,) = (node for node in graph.node if "states" in node.input)
    gather.CopyFrom(helper.make_node("Squeeze", [batch, axis], list(gather.output)))
    graph.node.insert(0, helper.make_node("Constant", [], [axis], value_ints=[0]))
    batches = [node.output[0] for node in graph.node if node.op_type == "Unsqueeze" and gather.output[0] in node.input]
    substitute(graph.node, dict.fromkeys(batches[:1], batch))
    return batch


def _gather_as_batch(result: str) -> list[NodeProto]:
    return [
        helper.make_node("Constant", [], ["batch/axis"], value_ints=[0]),
        helper.make_node("Unsqueeze", ["rows", "batch/axis"], ["batch/rows"]),
        helper.make_node("Gather", ["states", "batch/rows"], [result]),
    ]


def _layout(kind: TypeProto) -> tuple[int, list[int]]:
    return kind.tensor_type.elem_type, [size.dim_value for size in kind.tensor_type.shape.dim]


class _Shared:
    """Nodes that read only the rows' inputs and constants. Equal ones get equal names, so each is kept once."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, TensorProto] = {}
        self._names = set(_ROW_INPUTS)

    def take_from(self, nodes: Sequence[NodeProto], weights: Mapping[str, TensorProto]) -> list[NodeProto]:
        """Returns the other nodes."""
        constants: dict[str, TensorProto | NodeProto] = {**_inline(weights)}
        constants |= {node.output[0]: node for node in nodes if node.op_type == "Constant"}
        others: list[NodeProto] = []
        new_names: dict[str, str] = {}
        for node in nodes:
            substitute([node], new_names)
            variables = set(names_read(node)) - constants.keys()
            if variables and variables <= self._names:
                substitute([node], {name: self._constant(constants[name]) for name in node.input if name in constants})
                new_names |= zip(list(node.output), self._add(node), strict=True)
            else:
                others.append(node)
        return others

    def _constant(self, original: TensorProto | NodeProto) -> str:
        copy = type(original).FromString(original.SerializeToString())
        if isinstance(copy, NodeProto):
            return self._add(copy)[0]
        copy.name = ""
        copy.name = _digest(copy)
        self.constants[copy.name] = copy
        return str(copy.name)

    def _add(self, node: NodeProto) -> list[str]:
        node.output[:] = [""] * len(node.output)
        node.output[:] = [f"{_digest(node)}/{place}" for place in range(len(node.output))]
        if node.output[0] not in self._names:
            self.nodes.append(node)
            self._names.update(node.output)
        return list(node.output)


def _digest(proto: TensorProto | NodeProto) -> str:
    return hashlib.sha256(proto.SerializeToString(deterministic=True)).hexdigest()[:24]


def _inline(weights: Mapping[str, TensorProto]) -> dict[str, TensorProto]:
    return {name: tensor for name, tensor in weights.items() if not tensor.external_data}


def _graph(
    nodes: Sequence[NodeProto],
    inputs: Iterable[ValueInfoProto],
    outputs: Iterable[ValueInfoProto],
    weights: Mapping[str, TensorProto],
) -> GraphProto:
    read = dict.fromkeys(name for node in nodes for name in names_read(node) if name in weights)
    return helper.make_graph(nodes, "joined", [*inputs], [*outputs], [weights[name] for name in read])
