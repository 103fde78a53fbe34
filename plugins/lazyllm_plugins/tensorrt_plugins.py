"""The operations as TensorRT IPluginV3 plugins. No wheel ships TensorRT's headers, so they are Python classes."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from lazyllm_plugins import cuda_kernels
from lazyllm_plugins.operations import OPERATIONS, Buffer, Operation

_VERSION = "1"


def dtype_names(trt: Any) -> dict[Any, str]:
    return {trt.float32: "float32", trt.float16: "float16", trt.bfloat16: "bfloat16", trt.int64: "int64"}


@cache
def register_plugins(trt: Any) -> list[Any]:
    """Register with `tensorrt` or `tensorrt_rtx`. The cache keeps the creators alive; the registry does not."""
    names = dtype_names(trt)
    types = {name: kind for kind, name in names.items()}

    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime):  # type: ignore[misc]
        def __init__(self, operation: Operation) -> None:
            for base in type(self).__bases__:
                base.__init__(self)  # type: ignore[misc]
            self.operation = operation
            self.plugin_name, self.plugin_version, self.plugin_namespace = operation.name, _VERSION, ""
            self.num_outputs = len(operation.output_types(["float32"]))

        def get_capability_interface(self, kind: Any) -> "Plugin":
            return self

        def clone(self) -> "Plugin":
            return Plugin(self.operation)

        def attach_to_context(self, context: Any) -> "Plugin":
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return trt.PluginFieldCollection([])

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return [types[name] for name in self.operation.output_types([names[kind] for kind in input_types])]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any) -> list[Any]:
            return [trt.DimsExprs(shape) for shape in self.operation.output_shapes(inputs)]

        def get_aliased_input(self, output_index: int) -> int:
            return self.operation.aliases.get(output_index, -1)

        def supports_format_combination(self, position: int, tensors: Sequence[Any], input_count: int) -> bool:
            # The network is strongly typed, so the types are already the graph's.
            return bool(tensors[position].desc.format == trt.TensorFormat.LINEAR)

        def enqueue(
            self,
            input_descriptions: Sequence[Any],
            output_descriptions: Sequence[Any],
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            dtype = names[input_descriptions[0].type]
            buffers = _buffers(inputs, input_descriptions), _buffers(outputs, output_descriptions)
            for launch in self.operation.launches(*buffers):
                cuda_kernels.current_launcher(dtype)(launch, stream)

        # TensorRT requires these three. They have nothing to do: enqueue plans its launches from the shapes.
        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None: ...
        def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None: ...
        def set_tactic(self, tactic: int) -> None: ...

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self, kind: type[Operation]) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self._kind = kind
            self.name, self.plugin_version, self.plugin_namespace = kind.name, _VERSION, ""
            self.field_names = trt.PluginFieldCollection([])

        def create_plugin(self, name: str, attributes: Any, phase: Any) -> Plugin:
            return Plugin(self._kind())

    creators = [Creator(kind) for kind in OPERATIONS]
    for creator in creators:
        if not trt.get_plugin_registry().register_creator(creator, ""):
            raise RuntimeError(f"TensorRT already has a plugin named {creator.name}")
    return creators


def _buffers(addresses: Sequence[int], descriptions: Sequence[Any]) -> list[Buffer]:
    return [Buffer(address, tuple(each.dims)) for address, each in zip(addresses, descriptions, strict=True)]
