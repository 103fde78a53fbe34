"""Give a layer's ExpertMatMul nodes their bodies in standard ONNX. Each row meets only its own experts' matrices.

A pair is a row and one of its experts. Both bodies group the pairs by expert.
"""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from lazyllm_export.expert_nodes import expert_nodes
from lazyllm_runtime.backends.onnxruntime.native_experts import EXPERTS_DOMAIN, IN_BLOCKS, IN_FLOATS, IN_W8A8
from lazyllm_runtime.bundle.quantisation import BLOCK
from lazyllm_runtime.errors import LazyLLMError

_FUNCTION = """
<domain: "{domain}", opset_import: ["": {opset}, "com.microsoft": 1]>
{name} {attributes} (rows, experts, factors, {parts}) => (result) {{
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    two = Constant <value_ints = [2]> ()
    rest = Constant <value_ints = [-1]> ()
    first = Constant <value_int = 0> ()
    step = Constant <value_int = 1> ()
    {reading}
    flat_rows = Flatten <axis = 2> (read_rows)
    pair_experts = Reshape(experts, rest)
    pairs = Shape(pair_experts)
    row_count = Shape <end = 1> (flat_rows)
    pairs_a_row = Div(pairs, row_count)
    {multiplying}
    pair_shape = Shape(experts)
    outputs = Shape <start = 1> (products)
    product_shape = Concat <axis = 0> (pair_shape, outputs)
    by_pair = Reshape(products, product_shape)
    like_factors = CastLike(factors, products)
    factor_rows = Unsqueeze(like_factors, two)
    sums = MatMul(factor_rows, by_pair)
    summed = Squeeze(sums, two)
    result = CastLike(summed, factors)
}}
"""

# For ONNX Runtime, in float32, so that a CPU never widens a whole stack. It holds one expert's matrix at a time.
_IN_A_LOOP = """
    sorted_experts, order = TopK <largest = 0> (pair_experts, pairs)
    used, unused_indices, unused_inverse, counts = Unique(sorted_experts)
    sources = Div(order, pairs_a_row)
    wide_rows = Cast <to = 1> (flat_rows)
    stops = CumSum(counts, first)
    starts = Sub(stops, counts)
    turns = Size(used)
    nothing = SequenceEmpty <dtype = 1> ()
    groups = Loop(turns, "", nothing) <
        body = one_expert (int64 turn, bool going, seq(float[]) earlier) => (bool still_going, seq(float[]) so_far) {{
            still_going = Identity(going)
            chosen = Gather(used, turn)
            place = Unsqueeze(turn, zero)
            start = Gather(starts, place)
            stop = Gather(stops, place)
            own_sources = Slice(sources, start, stop)
            own_rows = Gather(wide_rows, own_sources)
            {product}
            so_far = SequenceInsert(earlier, product)
        }}
    >
    grouped = ConcatFromSequence <axis = 0> (groups)
    unused_ranks, places = TopK <largest = 0> (order, pairs)
    products = Gather(grouped, places)
"""
_LOOP_PRODUCTS = {
    IN_FLOATS: """
        matrix = Gather(stack, chosen)
        wide_matrix = Cast <to = 1> (matrix)
        product = Gemm <transB = 1> (own_rows, wide_matrix)""",
    IN_W8A8: """
        own_codes = Gather(codes, chosen)
        own_scales = Gather(scales, chosen)
        levels = Cast <to = 1> (own_codes)
        unscaled = Gemm <transB = 1> (own_rows, levels)
        product = Mul(unscaled, own_scales)""",
    IN_BLOCKS: f"""
        own_codes = Gather(codes, chosen)
        own_scales = Gather(scales, chosen)
        own_zero_points = Gather(zero_points, chosen)
        wide_scales = Cast <to = 1> (own_scales)
        product = com.microsoft.MatMulNBits <N: int = @N, K: int = @K, bits: int = @bits, block_size = {BLOCK}> (
            own_rows, own_codes, wide_scales, own_zero_points
        )""",
}

# For TensorRT, where no shape may depend on the data. Each expert's pairs are padded to whole tiles of pairs / experts
# rows, rounded up. So there are at most twice as many tiles as experts, and never more than pairs.
_IN_TILES = """
    stack_size = Shape <end = 1> ({stack})
    rounded_up = Add(pairs, stack_size)
    below = Sub(rounded_up, one)
    height = Div(below, stack_size)
    twice = Mul(stack_size, two)
    tiles = Min(pairs, twice)

    expert_count = Squeeze(stack_size, zero)
    every_expert = Range(first, expert_count, step)
    expert_column = Unsqueeze(pair_experts, one)
    is_own = Equal(expert_column, every_expert)
    owns = Cast <to = 7> (is_own)
    counts = ReduceSum <keepdims = 0> (owns, zero)
    spare = Sub(height, one)
    padded_counts = Add(counts, spare)
    tile_counts = Div(padded_counts, height)
    tile_stops = CumSum(tile_counts, first)
    tile_starts = Sub(tile_stops, tile_counts)
    first_places = Mul(tile_starts, height)
    ranks = CumSum <exclusive = 1> (owns, first)
    every_place = Add(ranks, first_places)
    own_places = Mul(every_place, owns)
    places = ReduceSum <keepdims = 0> (own_places, one)

    tile_count = Squeeze(tiles, zero)
    every_tile = Range(first, tile_count, step)
    tile_column = Unsqueeze(every_tile, one)
    is_after = GreaterOrEqual(tile_column, tile_stops)
    after = Cast <to = 7> (is_after)
    finished = ReduceSum <keepdims = 0> (after, one)
    last_expert = Sub(stack_size, one)
    chosen = Min(finished, last_expert)

    pair_count = Squeeze(pairs, zero)
    every_pair = Range(first, pair_count, step)
    pair_sources = Div(every_pair, pairs_a_row)
    room = Mul(tiles, height)
    padding = Expand(zero, room)
    flat_sources = ScatterElements(padding, places, pair_sources)
    tile_shape = Concat <axis = 0> (tiles, height)
    sources = Reshape(flat_sources, tile_shape)
    own_rows = Gather(flat_rows, sources)
    {matrices}
    columns = Transpose <perm = [0, 2, 1]> (matrices)
    tiled = MatMul(own_rows, columns)
    padded = Flatten <axis = 2> (tiled)
    products = Gather(padded, places)
"""
# TensorRT lets 8-bit constants go only to DequantizeLinear, which would widen every expert. So the codes are read as
# 32-bit words, and those of the chosen experts are taken apart. They are in two's complement.
_FROM_WORDS = """
    own_words = Gather(codes, chosen)
    signed_words = Cast <to = 7> (own_words)
    wrap = Constant <value_int = 4294967296> ()
    words = Add(signed_words, wrap)
    word_column = Unsqueeze(words, rest)
    place_values = Constant <value_ints = {place_values}> ()
    shifted = Div(word_column, place_values)
    half = Constant <value_int = {half}> ()
    base = Constant <value_int = {base}> ()
    raised = Add(shifted, half)
    digits = Mod(raised, base)
    whole_levels = Sub(digits, half)
    levels = CastLike(whole_levels, scales)
    own_scales = Gather(scales, chosen)
    last_two = Constant <value_ints = [-2, -1]> ()
    scale_blocks = Unsqueeze(own_scales, last_two)
    weights = Mul(levels, scale_blocks)
    matrix_shape = Constant <value_ints = [0, 0, -1]> ()
    matrices = Reshape(weights, matrix_shape)
"""
_PARTS = {IN_FLOATS: ["stack"], IN_W8A8: ["codes", "scales", "steps"], IN_BLOCKS: ["codes", "scales", "zero_points"]}


def define_experts(model: ir.Model, target: str) -> None:
    """ONNX Runtime's stay functions, so that the CPU back end can put its own operator in their place."""
    for node in expert_nodes(model):
        name, parts = node.op_type, _PARTS[node.op_type][: len(node.inputs) - 3]
        if target == "tensorrt":
            matrices = "matrices = Gather(stack, chosen)" if name == IN_FLOATS else _from_words(node)
            multiplying = _IN_TILES.format(stack=parts[0], matrices=matrices)
        else:
            multiplying = _IN_A_LOOP.format(product=_LOOP_PRODUCTS[name])
        text = _FUNCTION.format(
            domain=EXPERTS_DOMAIN,
            opset=model.opset_imports[""],
            name=name,
            attributes="<N, K, bits>" if name == IN_BLOCKS else "",
            parts=", ".join(parts),
            reading="read_rows = Mul(rows, steps)" if name == IN_W8A8 else "read_rows = Identity(rows)",
            multiplying=multiplying,
        )
        model.functions.update(ir.from_onnx_text(f"<ir_version: 11> empty () => () {{}} {text}").functions)
    if target == "tensorrt":
        for tidy in InlinePass(lambda function: function.domain == EXPERTS_DOMAIN), NameFixPass():
            tidy(model)
        model.opset_imports.pop(EXPERTS_DOMAIN, None)


def _from_words(node: ir.Node) -> str:
    """It makes words of the node's codes."""
    codes, bits = node.inputs[3], node.attributes.get_int("bits", 8)
    assert codes is not None and codes.shape is not None
    *rows, width = codes.shape.numpy()
    if width % 4:
        raise LazyLLMError(f"TensorRT takes w8a8 experts only with a multiple of 4 inputs, and these have {width}")
    codes.dtype, codes.shape = ir.DataType.INT32, ir.Shape([*rows, width // 4])
    return _FROM_WORDS.format(place_values=[2**at for at in range(0, 32, bits)], half=2 ** (bits - 1), base=2**bits)
