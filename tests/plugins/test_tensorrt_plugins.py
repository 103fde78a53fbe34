"""A build never calls `enqueue`, so it is called here, with TensorRT's own descriptors and the kernels on the CPU."""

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


@pytest.mark.parametrize(("check", "dtype"), CASES)
def test_a_deserialised_plugin_launches_the_kernels_on_the_given_stream(check, dtype, emulated_kernels, monkeypatch):
    streams = set()

    def launcher_for(dtype):
        return lambda launch, stream: (streams.add(stream), emulated_kernels(dtype)(launch, stream))

    def run(operation, inputs, outputs):
        (creator,) = (creator for creator in register_plugins(trt) if creator.name == operation.name)
        built = creator.create_plugin("node", trt.PluginFieldCollection([]), trt.TensorRTPhase.BUILD)
        loaded = creator.create_plugin("node", built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
        plugin = loaded.attach_to_context(None)

        sources, targets = list(map(described, inputs)), list(map(described, outputs))
        assert plugin.get_output_data_types([each.type for each in sources]) == [each.type for each in targets]
        assert operation.output_shapes([array.shape for array in inputs]) == [list(array.shape) for array in outputs]
        addresses = ([array.ctypes.data for array in side] for side in (inputs, outputs))
        plugin.enqueue(sources, targets, *addresses, 0, STREAM)

    monkeypatch.setattr(cuda_kernels, "current_launcher", launcher_for)
    CHECKS[check](run, dtype)
    assert streams == {STREAM}
