"""Trace a recurrent layer's convolution and scan as one node, and give it a body for ONNX Runtime."""

from dataclasses import asdict, astuple

import onnx_ir as ir
import torch
from torch import Tensor

from lazyllm_runtime.backends.onnxruntime.stored_recurrence import RECURRENCE_DOMAIN, STARTS, STATE
from lazyllm_runtime.bundle.manifest import GATED_DELTA, MAMBA2, Recurrence

# Every sequence's history is put before all the rows. A tap reads an earlier row of its own sequence, or else there.
_FUNCTION = """
<domain: "{domain}", opset_import: ["": {opset}, "com.microsoft": 1]>
{name} (inputs, taps, {gates} starts, state) => (context, next_state) {{
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    far = Constant <value_ints = [{state_size}]> ()
    first = Constant <value_int = 0> ()
    step = Constant <value_int = 1> ()
    edges = Cast <to = 7> (starts)
    sequences = Shape <end = 1> (state)
    edge_count = Shape(edges)
    stops = Slice(edges, one, edge_count)
    rows = Squeeze(inputs, zero)
    count = Shape <end = 1> (rows)
    row_count = Squeeze(count, zero)
    every_row = Range(first, row_count, step)
    row_column = Unsqueeze(every_row, one)
    is_after = GreaterOrEqual(row_column, stops)
    after = Cast <to = 7> (is_after)
    owners = ReduceSum(after, one)
    own_starts = Gather(edges, owners)

    history_size = Constant <value_ints = [{history_size}]> ()
    flat_history = Slice(state, zero, history_size, one)
    by_channel = Constant <value_ints = [-1, {channels}]> ()
    history = Reshape(flat_history, by_channel)
    known = Concat <axis = 0> (history, rows)
    lags = Constant <value_ints = {lags}> ()
    reach = Constant <value_int = {reach}> ()
    wanted = Sub(row_column, lags)
    within = Sub(wanted, own_starts)
    is_earlier = Less(within, first)
    next_owners = Add(owners, step)
    history_stops = Mul(next_owners, reach)
    in_history = Add(history_stops, within)
    history_rows = Mul(sequences, reach)
    in_rows = Add(history_rows, wanted)
    places = Where(is_earlier, in_history, in_rows)
    bias_place = Constant <value_int = {taps}> ()
    sum_0 = Gather(taps, bias_place)
    {summing}
    {activating}

    last_rows = Sub(stops, step)
    last_places = Gather(places, last_rows)
    kept_places = Slice(last_places, one, far, one)
    kept = Gather(known, kept_places)
    next_history = Flatten(kept)
    {scanning}
}}
"""
_TAP = """
    tap_{tap} = Constant <value_int = {tap}> ()
    places_{tap} = Gather <axis = 1> (places, tap_{tap})
    rows_{tap} = Gather(known, places_{tap})
    weights_{tap} = Gather(taps, tap_{tap})
    product_{tap} = Mul(rows_{tap}, weights_{tap})
    sum_{next} = Add(sum_{tap}, product_{tap})
"""
_SILU, _NO_ACTIVATION = "shares = Sigmoid({0}) convolved = Mul({0}, shares)", "convolved = Identity({0})"
_NO_SCAN = "context = Unsqueeze(convolved, zero) next_state = Identity(next_history)"
# The kernel's state is [heads, value_size, key_size].
_SCAN = """
    widths = Constant <value_ints = {widths}> ()
    {parts} = Split <axis = 1> (convolved, widths)
    key_shape = Constant <value_ints = [-1, {key_heads}, {key_size}]> ()
    value_shape = Constant <value_ints = [-1, {heads}, {value_size}]> ()
    queries = Reshape(flat_queries, key_shape)
    keys = Reshape(flat_keys, key_shape)
    values = Reshape(flat_values, value_shape)
    gate_shape = Constant <value_ints = [-1, {heads}]> ()
    decay_gate, rate_gate, skip_gate = Split <axis = 2, num_outputs = 3> (gates)
    log_decays = Reshape(decay_gate, gate_shape)
    rates = Reshape(rate_gate, gate_shape)
    column_shape = Constant <value_ints = [-1, {heads}, 1]> ()
    skips = Reshape(skip_gate, column_shape)
    flat_matrices = Slice(state, history_size, far, one)
    matrix_shape = Constant <value_ints = [-1, {heads}, {key_size}, {value_size}]> ()
    matrices = Reshape(flat_matrices, matrix_shape)
    by_value = Transpose <perm = [0, 1, 3, 2]> (matrices)
    {applying}
    skipped = Mul(values, skips)
    results = Add(answers, skipped)
    context_shape = Constant <value_ints = [1, -1, {width}]> ()
    context = Reshape(results, context_shape)
    next_matrices = Transpose <perm = [0, 1, 3, 2]> (next_by_value)
    next_flat_matrices = Flatten(next_matrices)
    next_state = Concat <axis = 1> (next_history, next_flat_matrices)
"""
_RULES = {
    GATED_DELTA: """answers, next_by_value = com.microsoft.GatedDeltaNet <qk_l2_norm = 1> (
        queries, keys, values, starts, log_decays, rates, by_value
    )""",
    MAMBA2: """rate_column = Reshape(rates, column_shape)
    writes = Mul(values, rate_column)
    answers, next_by_value = com.microsoft.GatedDeltaNet <update_rule = "gated", scale: float = 1.0> (
        queries, keys, writes, starts, log_decays, "", by_value
    )""",
}


def recurrence_marker(kind: Recurrence, inputs: Tensor, taps: Tensor, gates: Tensor | None) -> Tensor:
    context: Tensor = torch.onnx.ops.symbolic(
        f"{RECURRENCE_DOMAIN}::Recurrence",
        [inputs, taps] if gates is None else [inputs, taps, gates],
        asdict(kind) | {"silu": int(kind.silu)},
        dtype=torch.float32,
        shape=(1, inputs.shape[1], kind.width),
        version=1,
    )
    return context


def recurrence_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if node.domain == RECURRENCE_DOMAIN]


def traced_recurrence(model: ir.Model) -> Recurrence | None:
    """Before it is lowered."""
    if not (nodes := recurrence_nodes(model)):
        return None
    settings = {name: attribute.value for name, attribute in nodes[0].attributes.items()}
    return Recurrence(silu=bool(settings.pop("silu")), **settings)


def lower_recurrence(model: ir.Model, kind: Recurrence) -> None:
    """It stays a function, so that the back ends can put their own in its place."""
    (marker,), graph = recurrence_nodes(model), model.graph
    name = "_".join(map(str, ["Recurrence", *astuple(kind)]))  # A joined graph has every layer's.
    state, next_state = (
        ir.val(each, ir.DataType.FLOAT, ["sequences", kind.state_size]) for each in (STATE, f"{STATE}_out")
    )
    graph.inputs.extend([starts := ir.val(STARTS, ir.DataType.INT32, ["edges"]), state])
    node = ir.node(name, [*marker.inputs, starts, state], domain=RECURRENCE_DOMAIN, outputs=[ir.Value(), next_state])
    ir.convenience.replace_nodes_and_values(graph, marker, [marker], [node], marker.outputs, node.outputs[:1])
    graph.outputs.append(next_state)
    text = _FUNCTION.format(
        domain=RECURRENCE_DOMAIN,
        opset=model.opset_imports[""],
        name=name,
        gates="gates," * bool(kind.rule),
        state_size=kind.state_size + 1,
        history_size=kind.history_size,
        channels=kind.channels,
        taps=kind.taps,
        reach=kind.taps - 1,
        lags=[*reversed(range(kind.taps))],
        summing="".join(_TAP.format(tap=tap, next=tap + 1) for tap in range(kind.taps)),
        activating=(_SILU if kind.silu else _NO_ACTIVATION).format(f"sum_{kind.taps}"),
        scanning=_scan_text(kind) if kind.rule else _NO_SCAN,
    )
    model.functions.update(ir.from_onnx_text(f"<ir_version: 11> empty () => () {{}} {text}").functions)
    model.opset_imports["com.microsoft"] = 1


def _scan_text(kind: Recurrence) -> str:
    names, keys = ("flat_queries", "flat_keys", "flat_values"), kind.key_heads * kind.key_size
    _, parts, widths = zip(*sorted(zip(kind.first_channels, names, (keys, keys, kind.width), strict=True)), strict=True)
    return _SCAN.format(
        **asdict(kind), width=kind.width, parts=", ".join(parts), widths=[*widths], applying=_RULES[kind.rule]
    )
