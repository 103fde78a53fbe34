"""A build never calls `enqueue`, so it is called here, with TensorRT's own descriptors and the kernels on the CPU."""

from dataclasses import asdict

import numpy as np
import pytest
import tensorrt_rtx as trt

from lazyllm_plugins import cuda_kernels
from lazyllm_plugins.tensorrt_plugins import dtype_names, register_plugins
from tests.plugins.kernel_cases import CASES, CHECKS

STREAM = 1234


def described(array):
    description = trt.PluginTensorDesc()
    description.dims = trt.Dims(array.shape)
    description.type = {name: kind for kind, name in dtype_names(trt).items()}[array.dtype.name]
    return description


def at_largest(array):
    description = trt.DynamicPluginTensorDesc()
    description.max = trt.Dims(array.shape)
    return description


@pytest.mark.parametrize(("check", "dtype"), CASES)
def test_a_deserialised_plugin_launches_the_kernels_on_the_given_stream(check, dtype, emulated_kernels, monkeypatch):
    streams = set()

    def launcher_for(dtype):
        return lambda launch, stream: (streams.add(stream), emulated_kernels(dtype)(launch, stream))

    def run(operation, inputs, outputs):
        (creator,) = (creator for creator in register_plugins(trt) if creator.name == operation.name)
        values = {name: np.float32([value]) for name, value in asdict(operation).items()}
        fields = [trt.PluginField(name, value, trt.PluginFieldType.FLOAT32) for name, value in values.items()]
        built = creator.create_plugin("node", trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)
        loaded = creator.create_plugin("node", built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
        plugin = loaded.attach_to_context(None)

        sources, targets = list(map(described, inputs)), list(map(described, outputs))
        assert plugin.get_output_data_types([each.type for each in sources]) == [each.type for each in targets]
        assert operation.output_shapes([array.shape for array in inputs]) == [list(array.shape) for array in outputs]
        workspace = np.empty(plugin.get_workspace_size(list(map(at_largest, inputs)), []), np.uint8)
        addresses = ([array.ctypes.data for array in side] for side in (inputs, outputs))
        plugin.enqueue(sources, targets, *addresses, workspace.ctypes.data, STREAM)

    monkeypatch.setattr(cuda_kernels, "current_launcher", launcher_for)
    CHECKS[check](run, dtype)
    assert streams == {STREAM}
