"""The weightless graphs that run at a cut. Each holds one custom node, with an ONNX function body as its reference.

They are kept apart from the layers, so that a layer needs no plugin and any layer can be scored.
"""

from collections.abc import Sequence
from dataclasses import asdict

import onnx_ir as ir

from lazyllm_plugins.operations import Importance

_TYPE_NAMES = {"float32": "float", "float16": "float16", "bfloat16": "bfloat16"}

_HEADER = '<ir_version: 10, opset_import: ["": 23, "lazyllm": 1]>'
_FUNCTION_HEADER = '<domain: "lazyllm", opset_import: ["": 23]>'

_IMPORTANCE_BODY = """
LazyImportance <scale, softcap, sliding_window> (queries, positions, key_cache, key_positions) => (scores) {
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    two = Constant <value_ints = [2]> ()
    rest = Constant <value_ints = [-1]> ()
    filled = Shape(key_positions)
    heads = Shape <start = 1, end = 2> (queries)
    head_size = Shape <start = 2> (queries)
    kv_heads = Shape <start = 1, end = 2> (key_cache)

    stored_keys = Slice(key_cache, zero, filled, two)
    keys = Cast <to = 1> (stored_keys)
    key_columns = Transpose <perm = [0, 1, 3, 2]> (keys)
    window = Shape(positions)
    first = Neg(window)
    count = Shape <end = 1> (queries)
    newest = Slice(queries, first, count, zero)
    wide_queries = Cast <to = 1> (newest)
    by_head = Transpose <perm = [1, 0, 2]> (wide_queries)
    group_shape = Concat <axis = 0> (one, kv_heads, rest, head_size)
    by_group = Reshape(by_head, group_shape)
    products = MatMul(by_group, key_columns)
    factor = Constant <value_float: float = @scale> ()
    scaled = Mul(products, factor)
    head_shape = Concat <axis = 0> (heads, rest, filled)
    uncapped = Reshape(scaled, head_shape)
    CAPPING

    row_positions = Unsqueeze(positions, one)
    past = LessOrEqual(key_positions, row_positions)
    WINDOWING
    closed = Constant <value_float = -1e30> ()
    visible_logits = Where(visible, logits, closed)
    SOFTMAX
    scores = ReduceMean <keepdims = 0> (probabilities, one)
}
"""

_CAPPING = """
    cap = Constant <value_float: float = @softcap> ()
    shares = Div(uncapped, cap)
    bounded = Tanh(shares)
    logits = Mul(bounded, cap)
"""
_SOFTMAX = "probabilities = Softmax <axis = -1> (visible_logits)"
_SOFTMAX_WITH_SINKS = """
    sinks = Constant <value = float[{heads}, 1, 1] {{{sinks}}}> ()
    sink_shape = Concat <axis = 0> (heads, window, one)
    sink_column = Expand(sinks, sink_shape)
    with_sinks = Concat <axis = -1> (visible_logits, sink_column)
    shares_with_sinks = Softmax <axis = -1> (with_sinks)
    probabilities = Slice(shares_with_sinks, zero, filled, two)
"""
_WINDOWING = """
    reach = Constant <value_float: float = @sliding_window> ()
    too_old = Sub(row_positions, reach)
    recent = Greater(key_positions, too_old)
    visible = And(past, recent)
"""

# ONNX's TopK gives ties to the lower index, and leaves NaN undefined; here NaN counts as minus infinity.
_TOP_K_BODY = """
LazyTopK (values, places) => (chosen) {
    count = Shape(places)
    undefined = IsNaN(values)
    lowest = Constant <value_float = -inf> ()
    ordered = Where(undefined, lowest, values)
    best_values, best = TopK(ordered, count)
    chosen, ranks = TopK <largest = 0> (best, count)
}
"""

_MERGE_BODY = """
LazyMerge (aux, hidden, dropped, dropped_rows, revived_rows) => (aux_out, revived) {
    one = Constant <value_ints = [1]> ()
    leaving = Gather(hidden, dropped)
    targets = Unsqueeze(dropped_rows, one)
    aux_out = ScatterND(aux, targets, leaving)
    revived = Gather(aux, revived_rows)
}
"""


def importance_graph(
    dtype: str, heads: int, kv_heads: int, capacity: int, head_size: int, kind: Importance, sinks: Sequence[float] = ()
) -> ir.Model:
    """Each head's attention probability on each cache slot, averaged over the last `window` query rows."""
    element = _TYPE_NAMES[dtype]
    attributes = ", ".join(f"{name}: float = {float(value)}" for name, value in asdict(kind).items())
    graph = f"""
    importance (
        {element}[count, {heads}, {head_size}] queries, float[window] positions,
        {element}[1, {kv_heads}, {capacity}, {head_size}] key_cache, float[filled] key_positions
    ) => (float[{heads}, filled] scores) {{
        scores = lazyllm.LazyImportance <{attributes}> (queries, positions, key_cache, key_positions)
    }}"""
    body = _IMPORTANCE_BODY.replace("CAPPING", _CAPPING if kind.softcap else "logits = Identity(uncapped)")
    with_sinks = _SOFTMAX_WITH_SINKS.format(heads=heads, sinks=", ".join(map(str, sinks)))
    body = body.replace("SOFTMAX", with_sinks if sinks else _SOFTMAX)
    return _model(graph, body.replace("WINDOWING", _WINDOWING if kind.sliding_window else "visible = Identity(past)"))


def top_k_graph(heads: int) -> ir.Model:
    """The indices into `slots`, rising, of the best mean scores. Only the length of `places` is read: it is k."""
    graph = f"""
    top_k (float[{heads}, filled] scores, int64[candidates] slots, int64[kept] places) => (int64[kept] chosen) {{
        head_axis = Constant <value_ints = [0]> ()
        means = ReduceMean <keepdims = 0> (scores, head_axis)
        values = Gather(means, slots)
        chosen = lazyllm.LazyTopK(values, places)
    }}"""
    return _model(graph, _TOP_K_BODY)


def merge_graph(dtype: str, capacity: int, hidden_size: int) -> ir.Model:
    """`aux[dropped_rows] = hidden[dropped]` in place, and `revived = aux[revived_rows]`. No row is in both."""
    element = _TYPE_NAMES[dtype]
    graph = f"""
    merge (
        {element}[{capacity}, {hidden_size}] aux, {element}[in_flight, {hidden_size}] hidden,
        int64[leaving] dropped, int64[leaving] dropped_rows, int64[returning] revived_rows
    ) => ({element}[{capacity}, {hidden_size}] aux_out, {element}[returning, {hidden_size}] revived) {{
        aux_out, revived = lazyllm.LazyMerge(aux, hidden, dropped, dropped_rows, revived_rows)
    }}"""
    return _model(graph, _MERGE_BODY)


def _model(graph: str, body: str) -> ir.Model:
    return ir.from_onnx_text(_HEADER + graph + _FUNCTION_HEADER + body)
