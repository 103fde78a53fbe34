"""Read and rewire lists of ONNX nodes, the branches of an If included."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

_CAPACITY_AXES = {"key_cache": 2, "value_cache": 2, "aux": 0}


def names_read(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for branch in branches(node):
        own = {*names_written(branch.node), *(tensor.name for tensor in branch.initializer)}
        yield from (name for inner in branch.node for name in names_read(inner) if name not in own)


def names_written(nodes: Iterable[NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output]


def needed_for(results: Collection[str], nodes: Sequence[NodeProto], given: str) -> tuple[list[NodeProto], set[str]]:
    """The nodes that compute `results` from `given`, and the names that they read and do not write."""
    wanted, found = set(results), []
    for node in reversed(nodes):
        if wanted.intersection(node.output) - {given}:
            found.append(node)
            wanted = wanted.difference(node.output).union(names_read(node))
    return found[::-1], wanted


def queries_graph(layer: ModelProto) -> ModelProto:
    """The part of a layer that gives its queries. It reads the layer's own weight file."""
    graph = layer.graph
    nodes, read = needed_for(["queries"], graph.node, "states")
    part = helper.make_graph(
        nodes,
        "queries",
        [value for value in graph.input if value.name in read],
        [value for value in graph.output if value.name == "queries"],
        [tensor for tensor in graph.initializer if tensor.name in read],
    )
    return helper.make_model(part, ir_version=layer.ir_version, opset_imports=layer.opset_import)


def allow_any_capacity(graph: GraphProto) -> set[int]:
    """Stored graphs declare caches of the whole context, but run on shorter ones too. Returns what was declared."""
    declared = set()
    for value in (*graph.input, *graph.output, *graph.value_info):
        if (axis := _CAPACITY_AXES.get(value.name.removesuffix("_out"))) is not None:
            for size in value.type.tensor_type.shape.dim[axis : axis + 1]:
                declared.add(size.dim_value)
                size.dim_param = "capacity"
    for node in graph.node:
        for branch in branches(node):
            for output, value in zip(node.output, branch.output, strict=True):
                if output.removesuffix("_out") in _CAPACITY_AXES:
                    value.type.tensor_type.ClearField("shape")
    return declared


def substitute(nodes: Iterable[NodeProto], names: Mapping[str, str]) -> None:
    """Make the nodes read other names."""
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        for branch in branches(node):
            substitute(branch.node, names)


def add_prefix(graph: GraphProto, prefix: str, kept: Collection[str]) -> None:
    for value in (*graph.initializer, *graph.value_info, *graph.output):
        value.name = prefix + value.name
    for node in graph.node:
        node.name = ""
        for names in node.input, node.output:
            names[:] = [prefix + name if name and name not in kept else name for name in names]
        for branch in branches(node):
            add_prefix(branch, prefix, kept)


def branches(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def external_span(tensor: TensorProto) -> range:
    """In its file."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return range(int(entries["offset"]), int(entries["offset"]) + int(entries["length"]))
