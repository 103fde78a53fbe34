"""Set a paged back end up on the CPU as it is on a GPU: with the kernels' source, and with replays."""

from types import SimpleNamespace
from unittest.mock import Mock

from torch.utils._python_dispatch import TorchDispatchMode

from lazyllm_runtime import LLM
from lazyllm_runtime.backends.torch import backend as pytorch
from lazyllm_runtime.backends.torch import replays
from tests.engines import backend_of


def record_captures(monkeypatch):
    """A replay repeats the captured call with that call's arguments, as a CUDA graph does."""
    captured = []

    def capture(run, pool_owner):
        assert pool_owner is (captured[0] if captured else None)
        captured.append(SimpleNamespace(replay=Mock(wraps=run), call=run.args[0]))
        return captured[-1]

    monkeypatch.setattr(replays, "capture_cuda_graph", capture)
    return captured


def torch_as_on_a_gpu(bundle, launcher, monkeypatch, **settings):
    with monkeypatch.context() as patch:
        patch.setattr(pytorch, "kernels_if_any", lambda memory, dtype: launcher)
        llm = LLM(bundle, backend="torch", **settings)
    backend_of(llm).replays = replays.Replays()
    return llm, record_captures(monkeypatch)


def torch_operations(called):
    """Wraps a function, so that the name of each is appended to `called`."""

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            called.append(operation.overloadpacket.__name__)
            return operation(*args, **kwargs or {})

    def watched(function):
        def call():
            with Watching():
                function()

        return call

    return watched
