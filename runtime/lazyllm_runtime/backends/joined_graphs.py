"""Join a bundle's layers and head into one graph, so that one session and thread pool run any stretch in one call.

Two things change on the way, and neither changes a result:

- What every layer derives from the positions alone, such as rotary angles, is computed once.
- The boundary between layers moves back to just after attention. What follows it, the MLP, treats each row alone, so it
  can wait: it runs at the start of the next layer, or of the head, for the rows that get there.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from lazyllm_runtime.backends.onnx_nodes import add_prefix, names_read, names_written, needed_for, substitute
from lazyllm_runtime.backends.packed_products import pack_products

CACHES = "key_cache", "value_cache"
_SHARED_INPUTS = "states", "rows", "positions", "first_slot", "key_positions", "masked"


def input_name(layer: int, name: str) -> str:
    """Each layer has its own caches, and a bool `runs`."""
    return f"{layer}/{name}"


def output_name(layer: int, name: str) -> str:
    """Each layer writes its caches, `hidden [1, count, hidden_size]` and `queries`.

    Bind the caches to their inputs, and the others to the same memory in every layer: then skipping one copies nothing.
    """
    return f"{layer}/{name}/result"


def join(layers: Sequence[ModelProto], head: ModelProto) -> ModelProto:
    """The head counts as one more layer, with only `runs` of its own. The arguments are taken apart."""
    types = {value.name: value.type for value in (*layers[0].graph.input, *layers[0].graph.output)}
    state = types["states"].tensor_type
    types["hidden"] = helper.make_tensor_type_proto(state.elem_type, [1, "count", state.shape.dim[1].dim_value])
    written = "hidden", "queries", *CACHES
    kinds = [types[name] for name in written]
    inputs = [helper.make_value_info(name, types[name]) for name in ("queries", *_SHARED_INPUTS)]
    outputs: list[ValueInfoProto] = []
    nodes, passed_on = _gather_as_batch("hidden"), ["hidden", "queries"]
    shared, waiting = _Shared(), _Part([], "", "")
    weights: dict[str, TensorProto] = {}

    for index, layer in enumerate(layers):
        prefix = input_name(index, "")
        pack_products(layer.graph)
        add_prefix(layer.graph, prefix, _SHARED_INPUTS)
        weights |= {tensor.name: tensor for tensor in layer.graph.initializer}
        attending, rest = _split(layer.graph, prefix, types["hidden"])
        body = [*waiting.reading(passed_on[0]), *attending.reading(waiting.result or passed_on[0])]
        body, waiting = shared.take_from(body, weights), rest

        caches = [prefix + name for name in CACHES]
        computed = [attending.result, prefix + "queries", *(f"{cache}_out" for cache in caches)]
        results = [output_name(index, name) for name in written]
        nodes.append(_gate(prefix, body, computed, [*passed_on, *caches], results, kinds, weights))
        inputs += map(helper.make_value_info, caches, kinds[2:])
        outputs += map(helper.make_value_info, results, kinds)
        passed_on = results[:2]

    prefix, logits = input_name(len(layers), ""), head.graph.output[0].type
    add_prefix(head.graph, prefix, _SHARED_INPUTS)
    weights |= {tensor.name: tensor for tensor in head.graph.initializer}
    source = _batch_of(head.graph, prefix)
    own = _Part(needed_for([prefix + "logits"], head.graph.node, source)[0], source, prefix + "logits")
    body = [*waiting.reading(passed_on[0]), *own.reading(waiting.result or passed_on[0])]
    results = [output_name(len(layers), "logits")]
    nodes.append(_gate(prefix, body, [own.result], ["logits"], results, [logits], weights))
    inputs.append(helper.make_value_info("logits", logits))
    inputs += (
        helper.make_tensor_value_info(node.input[0], TensorProto.BOOL, [1]) for node in nodes if node.op_type == "If"
    )
    outputs.append(helper.make_value_info(results[0], logits))

    # Large weights stay outside the branches: ONNX Runtime never frees a branch's own after it has repacked them.
    joined = _graph([*shared.nodes, *nodes], inputs, outputs, weights | shared.constants)
    opsets = {opset.domain: opset for source in (head, *layers) for opset in source.opset_import}
    return helper.make_model(joined, ir_version=head.ir_version, opset_imports=list(opsets.values()))


def _gate(
    prefix: str,
    body: Sequence[NodeProto],
    computed: Sequence[str],
    unchanged: Sequence[str],
    results: Sequence[str],
    kinds: Sequence[TypeProto],
    weights: Mapping[str, TensorProto],
) -> NodeProto:
    """The results are `computed` by `body` if it runs, and otherwise `unchanged`."""
    skipped = [helper.make_node("Identity", [name], [f"{prefix}same/{name}"]) for name in unchanged]
    running = _graph(body, [], map(helper.make_value_info, computed, kinds), _inline(weights))
    skipping = _graph(skipped, [], map(helper.make_value_info, names_written(skipped), kinds), {})
    return helper.make_node("If", [prefix + "runs"], results, then_branch=running, else_branch=skipping)


@dataclass(frozen=True)
class _Part:
    """Nodes from the states `source` to the states `result`, both [1, count, hidden_size]."""

    nodes: list[NodeProto]
    source: str
    result: str

    def reading(self, source: str) -> list[NodeProto]:
        substitute(self.nodes, {self.source: source})
        return self.nodes


def _split(graph: GraphProto, prefix: str, state: TypeProto) -> tuple[_Part, _Part]:
    """At the first state that is all that the rest of the layer needs. If only the last is, the rest is empty."""
    source, stored = _batch_of(graph, prefix), {tensor.name for tensor in graph.initializer}
    states = {value.name for value in graph.value_info if _layout(value.type) == _layout(state)}
    (last,) = (node for node in graph.node if prefix + "hidden" in node.output)
    if last.op_type == "Gather" and last.input[0] in states:
        result = last.input[0]
    else:
        result = prefix + "batch/result"
        graph.node.append(helper.make_node("Unsqueeze", [prefix + "hidden", prefix + "batch/axis"], [result]))
    boundary = next(
        name
        for name in names_written(graph.node)
        if name == result or (name in states and needed_for([result], graph.node, name)[1] - stored == {name})
    )
    written_early = [prefix + "queries", *(f"{prefix}{name}_out" for name in CACHES)]
    first, _ = needed_for([boundary, *written_early], graph.node, source)
    rest, _ = needed_for([result], graph.node, boundary)
    return _Part(first, source, boundary), _Part(rest, boundary, result if rest else "")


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
    """Nodes that read only the shared inputs and constants. Equal ones get equal names, so each is kept once."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, TensorProto] = {}
        self._names = set(_SHARED_INPUTS)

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
