"""Build TensorRT engines. building.py runs this file as a process of its own, because TensorRT can abort.

It reads the JSON file that it is given, prints each engine's name before building it, and fails with a message.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

from lazyllm_plugins.cache import read_cached, write_cached
from lazyllm_plugins.operations import OPERATIONS
from lazyllm_plugins.tensorrt_plugins import register_plugins

Profile = dict[str, list[int]]
"""The least, the typical and the largest size of each named dimension."""


def parse(trt: Any, builder: Any, logger: Any, graph: str, weights_folder: str) -> tuple[Any, Any]:
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    content = Path(graph).read_bytes()
    has_custom_node = any(operation.name.encode() in content for operation in OPERATIONS)
    if has_custom_node:
        # Without this the parser builds the node's function body, whose TopK is silently wrong past 3,840.
        parser.set_flag(trt.OnnxParserFlag.ENABLE_PLUGIN_OVERRIDE)
    if not parser.parse(content, str(Path(weights_folder, "graph.onnx"))):  # It looks for the weights beside this.
        sys.exit(parser.get_error(0).desc())
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    if has_custom_node and not any(layer.type == trt.LayerType.PLUGIN_V3 for layer in layers):
        sys.exit("the parser did not use the plugin")
    return network, parser


def attentions(trt: Any, network: Any) -> list[Any]:
    found = []
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer
            found.append(layer.attention)
    return found


def build(trt: Any, builder: Any, network: Any, config: Any) -> Any:
    """The plan or None. Only a vision encoder has attention, and TensorRT fails if it must fuse that and cannot."""
    every_attention = attentions(trt, network)
    for attention in every_attention:
        attention.decomposable = False
    if (plan := builder.build_serialized_network(network, config)) is not None or not every_attention:
        return plan
    for attention in every_attention:
        attention.decomposable = True
    return builder.build_serialized_network(network, config)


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
        network, _parser = parse(trt, builder, logger, engine["graph"], job["weights"])  # It owns the weights.
        config = configure(trt, builder, network, engine["profiles"])
        cache = config.create_timing_cache(timings) or config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)  # TensorRT-RTX times nothing, and leaves it empty.
        plan = build(trt, builder, network, config)
        if plan is None:
            sys.exit(1)  # The logger has said why.
        Path(engine["path"]).write_bytes(plan)
        timings = bytes(cache.serialize())
        write_cached(job["timing_cache"], timings)
        del plan, network, _parser


if __name__ == "__main__":
    main()
