"""Replace the attention marker, and a few slow patterns, by what each target runs best."""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.rewriter import pattern

from lazyllm_export.recurrences import recurrence_nodes
from lazyllm_export.tracing import MARKER_DOMAIN, Traced
from lazyllm_runtime.bundle.manifest import Heads
from lazyllm_runtime.errors import LazyLLMError

# The inputs before `positions` and the first output are the marker's own. The rest join the layer's interface.
_SIGNATURE = """
attention (
    {type}[1, count, {query_width}] query, {type}[1, count, {key_width}] key, {type}[1, count, {key_width}] value,
    {sinks_input}
    float[count] positions, int64[1] first_slot, float[filled] key_positions, bool[1] masked,
    {cache} key_cache, {cache} value_cache
) => (
    {type}[1, count, {query_width}] context,
    {type}[count, {heads}, {head_size}] queries, {cache} key_cache_out, {cache} value_cache_out
) {{
    query_shape = Constant <value_ints = [-1, {heads}, {head_size}]> ()
    queries = Reshape(query, query_shape)
"""

_VISIBLE = """
    column = Constant <value_ints = [1, 1, -1, 1]> ()
    row_positions = Reshape(positions, column)
    visible = LessOrEqual(key_positions, row_positions)
"""

_VISIBLE_IN_WINDOW = """
    column = Constant <value_ints = [1, 1, -1, 1]> ()
    row_positions = Reshape(positions, column)
    past = LessOrEqual(key_positions, row_positions)
    reach = Constant <value_float = {sliding_window}.0> ()
    too_old = Sub(row_positions, reach)
    recent = Greater(key_positions, too_old)
    visible = And(past, recent)
"""

# The kernel's own window counts slots. That is right if the slots are consecutive positions, or all within reach.
_NEEDS_MASK_FOR_WINDOW = """
    oldest = ReduceMin(key_positions)
    newest = ReduceMax(positions)
    span = Sub(newest, oldest)
    window = Constant <value_float = {sliding_window}.0> ()
    too_wide = GreaterOrEqual(span, window)
    step = Constant <value_float = 1.0> ()
    axis = Constant <value_int = 0> ()
    steps = Expand(step, filled)
    slots = CumSum <exclusive = 1> (steps, axis)
    consecutive = Add(slots, oldest)
    gaps = Sub(key_positions, consecutive)
    gap = ReduceL1(gaps)
    has_gaps = Cast <to = 9> (gap)
    miscounted = And(too_wide, has_gaps)
    needs_mask = Or(masked, miscounted)
"""

# GroupQueryAttention is a flash kernel that appends to the caches in place. Its bias input cannot be left empty at
# run time, so there are two of it; neither holds a weight. The bias is finite because a whole block can be hidden.
_GROUP_QUERY = "num_heads = {heads}, kv_num_heads = {kv_heads}, scale: float = {scale}, softcap: float = {softcap}"
_ONNXRUNTIME_BODY = """
    filled = Shape(key_positions)
    total = Cast <to = 6> (filled)
    count = Shape(positions)
    one = Constant <value_ints = [1]> ()
    last_row = Sub(count, one)
    wide_last_slot = Add(first_slot, last_row)
    last_slot = Cast <to = 6> (wide_last_slot)
    {needs_mask}
    context, key_cache_out, value_cache_out = If({condition}) <
        then_branch = with_mask () => ({type}[1, count, {query_width}] c1, {cache} k1, {cache} v1) {{
            {visible}
            open_fp32 = Constant <value_float = 0.0> ()
            open = Cast <to = {type_code}> (open_fp32)
            closed_fp32 = Constant <value_float = {lowest}> ()
            closed = Cast <to = {type_code}> (closed_fp32)
            bias = Where(visible, open, closed)
            c1, k1, v1 = com.microsoft.GroupQueryAttention <{group_query}> (
                query, key, value, key_cache, value_cache, last_slot, total, "", "", "", bias{sinks}
            )
        }},
        else_branch = causal () => ({type}[1, count, {query_width}] c2, {cache} k2, {cache} v2) {{
            c2, k2, v2 = com.microsoft.GroupQueryAttention <{group_query}, local_window_size = {local_window}> (
                query, key, value, key_cache, value_cache, last_slot, total{only_sinks}
            )
        }}
    >
}}
"""


def attention_settings(model: ir.Model) -> dict[str, Any]:
    """The scale, softcap, heads, kv_heads and head_size that the traced layer gave its attention."""
    return {name: attribute.value for name, attribute in _marker(model).attributes.items()}


def sinks_parameter(traced: Traced) -> str | None:
    """The name of the layer's attention sinks, if it has them."""
    name = next((sinks.name for sinks in _marker(traced.model).inputs[3:] if sinks is not None), None)
    if name is not None and name not in traced.weights:
        raise LazyLLMError("attention sinks that the layer computes are not supported; stored ones are")
    return name


def lower_attention(model: ir.Model, max_context: int, sliding_window: int) -> None:
    """For every target. Engines are built from what lies on either side of it."""
    marker = _marker(model)
    dtype = marker.outputs[0].dtype
    assert dtype is not None
    settings, has_sinks = attention_settings(model), len(marker.inputs) > 3
    heads, kv_heads, head_size = (settings[name] for name in Heads._fields)
    text = (_SIGNATURE + _ONNXRUNTIME_BODY).format(
        **settings,
        type=dtype.name.lower(),
        type_code=int(dtype),
        query_width=heads * head_size,
        key_width=kv_heads * head_size,
        cache=f"{dtype.name.lower()}[1, {kv_heads}, {max_context}, {head_size}]",
        visible=_VISIBLE_IN_WINDOW.format(sliding_window=sliding_window) if sliding_window else _VISIBLE,
        needs_mask=_NEEDS_MASK_FOR_WINDOW.format(sliding_window=sliding_window) if sliding_window else "",
        condition="needs_mask" if sliding_window else "masked",
        local_window=sliding_window or -1,
        group_query=_GROUP_QUERY.format(**settings),
        sinks_input=f"{dtype.name.lower()}[{heads}] sinks," * has_sinks,
        sinks=", sinks" * has_sinks,
        only_sinks=', "", "", "", "", sinks' * has_sinks,
        lowest=float(dtype.min) / 2,
    )
    body = ir.from_onnx_text('<ir_version: 11, opset_import: ["": 24, "com.microsoft": 1]>' + text).graph
    _splice(model.graph, marker, body)
    del model.opset_imports[MARKER_DOMAIN]
    model.opset_imports["com.microsoft"] = 1
    passes.NameFixPass()(model)


def tune(model: ir.Model, target: str) -> None:
    rules = [pattern.RewriteRule(_rotary_between_transposes, _rotary_on_rows)]
    if target != "tensorrt":
        rules.append(pattern.RewriteRule(_product_with_transpose, _fused_product))
        model.opset_imports["com.microsoft"] = 1
    pattern.RewriteRuleSet(rules).apply_to_model(model)
    _widen_norm_inputs(model.graph)
    passes.RemoveUnusedNodesPass()(model)


def accumulate_in_float32(graph: ir.Graph) -> None:
    """For a float16 graph. TensorRT may sum in float16 unless the operands are upcast, and it fuses the casts away."""
    for node in list(graph):
        operands = [each for each in node.inputs[:3] if each is not None]
        is_dequantised = any((source := each.producer()) and source.op_type == "DequantizeLinear" for each in operands)
        is_matmul = node.op_type in ("MatMul", "Gemm") and node.outputs[0].dtype == ir.DataType.FLOAT16
        if node.op_type == "Attention" or (is_matmul and not is_dequantised):
            casts = [ir.node("Cast", [each], {"to": int(ir.DataType.FLOAT)}) for each in operands]
            wide = ir.node(node.op_type, [*(cast.outputs[0] for cast in casts), *node.inputs[3:]], node.attributes)
            narrow = ir.node("Cast", wide.outputs, {"to": int(ir.DataType.FLOAT16)})
            wide.name = node.name
            ir.convenience.replace_nodes_and_values(
                graph, node, [node], [*casts, wide, narrow], node.outputs, narrow.outputs
            )


def _widen_norm_inputs(graph: ir.Graph) -> None:
    """Where a half-precision model scales its norm in float32, torch's fusion drops the cast that both targets need."""
    for node in list(graph):
        if node.op_type == "RMSNormalization":
            states, scale = node.inputs
            assert states is not None and scale is not None
            if scale.dtype is not None and states.dtype != scale.dtype:
                cast = ir.node("Cast", [states], {"to": int(scale.dtype)})
                cast.outputs[0].dtype = scale.dtype
                graph.insert_before(node, cast)
                node.replace_input_with(0, cast.outputs[0])


def require_one_mixer(model: ir.Model, index: int) -> None:
    """It is what the back ends cut a layer around."""
    attentions, recurrences = sum(node.domain == MARKER_DOMAIN for node in model.graph), len(recurrence_nodes(model))
    if attentions + recurrences != 1:
        if not recurrences:
            has = "several attentions" if attentions else "no attention, and no recurrence that we know"
        else:
            has = "both attention and a state-space or convolution part" if attentions else "several convolutions"
        raise LazyLLMError(f"layer {index} has {has}, which is not supported")


def _marker(model: ir.Model) -> ir.Node:
    (marker,) = (node for node in model.graph if node.domain == MARKER_DOMAIN)
    return marker


def _splice(graph: ir.Graph, marker: ir.Node, body: ir.Graph) -> None:
    inputs, outputs, nodes = list(body.inputs), list(body.outputs), list(body)
    body.inputs.clear()
    body.outputs.clear()
    body.remove(nodes)
    known = {value.name: value for value in graph.inputs} | dict(
        zip(("query", "key", "value", "sinks"), marker.inputs, strict=False)
    )
    for value in inputs:
        if (existing := known.get(value.name)) is not None:
            value.replace_all_uses_with(existing)
        else:
            graph.inputs.append(value)
    graph.insert_after(marker, nodes)
    marker.outputs[0].replace_all_uses_with(outputs[0])
    graph.remove(marker, safe=True)
    graph.outputs.extend(outputs[1:])


def _rotary_between_transposes(op: Any, rows: Any, cos: Any, sin: Any, split: Any, merge: Any) -> Any:
    by_head = op.Transpose(op.Reshape(rows, split, _allow_other_attributes=True), perm=[0, 2, 1, 3])
    rotated = op.RotaryEmbedding(by_head, cos, sin, _outputs=["rotated"])
    return op.Reshape(op.Transpose(rotated, perm=[0, 2, 1, 3]), merge, _allow_other_attributes=True)


def _rotary_on_rows(op: Any, rows: Any, cos: Any, sin: Any, rotated: ir.Value, **_: Any) -> Any:
    """RotaryEmbedding also takes [1, rows, heads x head_size], which saves two copies of the queries and keys."""
    node = rotated.producer()
    assert node is not None
    return op.RotaryEmbedding(rows, cos, sin, **{name: value.value for name, value in node.attributes.items()})


def _product_with_transpose(op: Any, rows: Any, weight: Any) -> Any:
    return op.MatMul(rows, op.Transpose(weight, perm=[1, 0]))


def _fused_product(op: Any, rows: Any, weight: Any) -> Any:
    """ONNX Runtime would otherwise copy every weight at load time to fold the transpose."""
    return op.FusedMatMul(rows, weight, transB=1, _domain="com.microsoft")
