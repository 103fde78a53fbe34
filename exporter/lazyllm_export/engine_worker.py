"""Build TensorRT engines. engines.py runs this file as a process of its own, because TensorRT can abort.

It reads the JSON file that it is given, prints each engine's name before building it, and fails with a message.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import onnx

from lazyllm_plugins.cache import read_cached, write_cached
from lazyllm_plugins.operations import OPERATIONS
from lazyllm_plugins.tensorrt_plugins import register_plugins

Profile = dict[str, list[int]]
"""The least, the typical and the largest size of each named dimension."""

CAUSAL_NODE = "causal_attention"
"""An Attention node whose rows each see exactly the slots up to their own."""
NOT_FUSED = "attention is not fused"
"""Printed, as a line, after the name of such an engine."""


def parse(trt: Any, builder: Any, logger: Any, graph: str) -> tuple[Any, Any]:
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    content = _without_causal_mask(graph)
    has_custom_node = any(operation.name.encode() in content for operation in OPERATIONS)
    if has_custom_node:
        # Without this the parser builds the node's function body, whose TopK is silently wrong past 3,840.
        parser.set_flag(trt.OnnxParserFlag.ENABLE_PLUGIN_OVERRIDE)
    if not parser.parse(content, graph):
        sys.exit(parser.get_error(0).desc())
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    if has_custom_node and not any(layer.type == trt.LayerType.PLUGIN_V3 for layer in layers):
        sys.exit("the parser did not use the plugin")
    for attention in attentions(trt, network):
        if attention.causal_kind != trt.CausalMaskKind.NONE:  # The parser aligns it top-left.
            attention.causal_kind = trt.CausalMaskKind.LOWER_RIGHT
    return network, parser


def attentions(trt: Any, network: Any) -> list[Any]:
    found = []
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer
            found.append(layer.attention)
    return found


def _without_causal_mask(graph: str) -> bytes:
    model = onnx.load_from_string(Path(graph).read_bytes())
    for attention in [node for node in model.graph.node if node.name == CAUSAL_NODE]:
        del attention.input[3:]
        attention.attribute.append(onnx.helper.make_attribute("is_causal", 1))
    return bytes(model.SerializeToString())


def build(trt: Any, builder: Any, network: Any, config: Any) -> tuple[Any, bool]:
    """The plan or None, and whether all attention is fused. TensorRT tells only by failing where it must be."""
    every_attention = attentions(trt, network)
    for attention in every_attention:
        attention.decomposable = False
    if (plan := builder.build_serialized_network(network, config)) is not None or not every_attention:
        return plan, True
    for attention in every_attention:
        attention.decomposable = True
    return builder.build_serialized_network(network, config), False


def configure(trt: Any, builder: Any, network: Any, profiles: list[Profile]) -> Any:
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    config.set_preview_feature(trt.PreviewFeature.ALIASED_PLUGIN_IO_10_03, True)
    for sizes in profiles:
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if -1 in tuple(tensor.shape):
                ranges = [
                    sizes[tensor.get_dimension_name(axis)] if size == -1 else [size] * 3
                    for axis, size in enumerate(tensor.shape)
                ]
                profile.set_shape(tensor.name, *zip(*ranges, strict=True))
        config.add_optimization_profile(profile)
    return config


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    trt = importlib.import_module(job["package"])
    register_plugins(trt)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    timings = read_cached(job["timing_cache"])
    for engine in job["engines"]:
        print(engine["name"], flush=True)
        network, _parser = parse(trt, builder, logger, engine["graph"])  # The parser owns the weights.
        config = configure(trt, builder, network, engine["profiles"])
        cache = config.create_timing_cache(timings) or config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)  # TensorRT-RTX times nothing, and leaves it empty.
        plan, fused = build(trt, builder, network, config)
        if plan is None:
            sys.exit(1)  # The logger has said why.
        if not fused:
            print(NOT_FUSED, flush=True)
        Path(engine["path"]).write_bytes(plan)
        timings = bytes(cache.serialize())
        write_cached(job["timing_cache"], timings)
        del plan, network, _parser


if __name__ == "__main__":
    main()
