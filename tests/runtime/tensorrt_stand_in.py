"""Stands in for TensorRT's runtime objects, which cannot exist without a GPU. It proves nothing about TensorRT.

It checks our side: each call must fit the installed package's signature and meet the conditions that NVIDIA documents.
The work is done by ONNX Runtime, on the graph that the engine was built from, at the addresses that it was given.
"""

import re
from functools import partial

import numpy as np

from lazyllm_plugins.cache import cache_path
from lazyllm_runtime.backends.onnxruntime.sessions import CPU_PROVIDER, open_model, read_graph
from lazyllm_runtime.backends.tensorrt.building import engine_graph, profiles

_TYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(int64)": "int64"}


def fits(argument, annotation):
    name = annotation.rpartition(".")[2].rpartition("::")[2]
    if name in ("SupportsInt", "SupportsIndex", "int"):
        return type(argument) is int
    return type(argument).__name__ == {"Buffer": "bytes"}.get(name, name)


class Checked:
    """Its subclasses are named after the real classes. `trt` is the real package."""

    trt = None

    def __getattribute__(self, name):
        value = super().__getattribute__(name)
        if name.startswith("_") or name == "trt":
            return value
        real = getattr(getattr(self.trt, type(self).__name__), name)
        assert isinstance(real, property) != callable(value), name
        if not callable(value):
            return value

        def call(*arguments):
            signatures = re.findall(rf"{name}\(self: [^,)]+(.*)\) ->", real.__doc__)
            overloads = [re.findall(r", \w+: ([\w.:]+)", signature) for signature in signatures]
            assert any(len(each) == len(arguments) and all(map(fits, arguments, each)) for each in overloads), name
            return value(*arguments)

        return call

    def __setattr__(self, name, value):
        assert name.startswith("_") or getattr(getattr(self.trt, type(self).__name__), name).fset, name
        super().__setattr__(name, value)


class IRuntimeCache(Checked):
    pass


class IRuntimeConfig(Checked):
    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        return True


class Runtime(Checked):
    def __init__(self, bundle):
        self._bundle = bundle
        self._contexts, self._is_replaying = [], False

    def deserialize_cuda_engine(self, plan):
        paths = [*self._bundle.folder.glob("*.engine"), *cache_path("engines").glob("*/*.engine")]
        name = next(path.stem for path in paths if path.stat().st_size == len(plan) and path.read_bytes() == plan)
        return ICudaEngine(self, name)


class ICudaEngine(Checked):
    def __init__(self, runtime, name):
        manifest = runtime._bundle.manifest
        self._runtime = runtime
        self._profiles = profiles(name, manifest.shape.max_context, manifest.engines)
        graph = engine_graph(name, partial(read_graph, runtime._bundle))
        self._session = open_model(runtime._bundle, graph, name, 1, CPU_PROVIDER)
        self._inputs = {value.name: value for value in self._session.get_inputs()}
        self._tensors = self._inputs | {value.name: value for value in self._session.get_outputs()}

    num_io_tensors = property(lambda self: len(self._tensors))
    num_optimization_profiles = property(lambda self: len(self._profiles))
    device_memory_size_v2 = property(lambda self: 1000 * len(self._tensors))

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return getattr(self.trt, _TYPES[self._tensors[name].type])

    def get_tensor_mode(self, name):
        return self.trt.TensorIOMode.INPUT if name in self._inputs else self.trt.TensorIOMode.OUTPUT

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, config):
        assert config._strategy == self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._runtime._contexts.append(IExecutionContext(self))
        return self._runtime._contexts[-1]


class IExecutionContext(Checked):
    def __init__(self, engine):
        self._engine, self._profile, self._runs = engine, engine._profiles[0], 0
        self._shapes, self._addresses, self._sizes = {}, {}, {}
        self._is_captured = False

    def set_optimization_profile_async(self, index, stream):
        assert not self._shapes
        self._profile = self._engine._profiles[index]
        return True

    def set_device_memory(self, address, size):
        assert size >= self._engine.device_memory_size_v2
        self._scratch = address

    def set_input_shape(self, name, shape):
        assert not self._is_captured
        for declared, size in zip(self._engine._inputs[name].shape, shape, strict=True):
            least, _, most = self._profile[declared] if isinstance(declared, str) else [declared] * 3
            if not least <= size <= most:
                return False
            self._sizes[declared] = size
        self._shapes[name] = shape
        return True

    def get_tensor_shape(self, name):
        shape = self._engine._tensors[name].shape
        if name == "logits":
            return [self._sizes["predictions"] * self._engine._runtime._bundle.manifest.shape.vocab_size]
        # torch names an output's row count in its own way; it is always that of the rows or tokens given.
        return [size if isinstance(size, int) else self._sizes.get(size, self._sizes.get("count")) for size in shape]

    def set_tensor_address(self, name, address):
        assert not self._is_captured
        self._addresses[name] = address
        return address != 0

    def execute_async_v3(self, stream):
        assert self._scratch
        self._is_captured |= self._engine._runtime._is_replaying  # It may never change after that.
        binding = self._engine._session.io_binding()
        for name, value in self._engine._tensors.items():
            assert self._addresses[name] == self._addresses[name.removesuffix("_out")]  # Aliases share their address.
            bind = binding.bind_input if name in self._engine._inputs else binding.bind_output
            shape = self.get_tensor_shape(name)
            assert tuple(shape) == self._shapes.get(name, tuple(shape))  # Dimensions of one name are equal.
            bind(name, "cpu", 0, np.dtype(_TYPES[value.type]), shape, self._addresses[name])
        self._engine._session.run_with_iobinding(binding)
        self._runs += 1
        return True
