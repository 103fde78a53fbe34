"""How each engine loads and generates, at its best settings. These run in worker processes."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from lazyllm_runtime import LazyLLMError, Policy
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model

Generate = Callable[[list[int], int, Policy | None], Iterator[int]]
"""(prompt, count, our policy) -> that many greedy tokens, past any end token. The first `next` starts the clock."""

LOOKUP_TOKENS = 5
"""The length of a peer's drafts."""
_GGUF_TYPES = {"float32": (0,), "float16": (1,), "bfloat16": (32,), "int8": (7,), "int4": (2, 3, 14, 15, 25, 30)}
"""Values of `general.file_type`."""


class Engine(ABC):
    name: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]
    """Imported before the load is timed. The first gives the version."""
    batches: ClassVar[bool] = False
    """Whether several threads may generate at once."""

    def with_lookup(self) -> "Engine | None":
        """The same with its own prompt lookup, if we can give it that."""
        return replace(self, lookup=True) if hasattr(self, "lookup") else None  # type: ignore[type-var]

    @abstractmethod
    def load(self, threads: int, capacity: int) -> Generate: ...

    @abstractmethod
    def precision(self) -> str: ...

    @abstractmethod
    def logits_along(self, threads: int, prompt: list[int], reply: list[int]) -> Iterable[ArrayLike]:
        """Load the model, and give its logits before each token of `reply`."""


def step_inputs(prompt: list[int], reply: list[int]) -> list[list[int]]:
    return [prompt, *([token] for token in reply[:-1])]


@dataclass(frozen=True)
class Ours(Engine):
    name = "lazyllm"
    modules = "onnxruntime", "onnx"
    batches = True
    folder: Path
    settings: EngineSettings
    lookup: bool = False
    """And streams, if the bundle uses them by default."""

    def load(self, threads: int, capacity: int) -> Generate:
        model = Model.load(self.folder, replace(self.settings, threads=threads))

        def generate(prompt: list[int], count: int, policy: Policy | None) -> Generator[int, None, float | None]:
            """Returns the share of drafted tokens that were right."""
            generation = model.generation(
                prompt, count, policy, ignore_eos=True, speculate=None if self.lookup else "off"
            )
            for chunk in model.engine.stream(generation):
                yield chunk.token_id
                if chunk.completion and (stats := chunk.completion.stats).drafted_tokens:
                    return stats.accepted_tokens / stats.drafted_tokens
            return None

        return generate

    def precision(self) -> str:
        return Bundle(self.folder).manifest.precision

    def logits_along(self, threads: int, prompt: list[int], reply: list[int]) -> Iterable[ArrayLike]:
        model = Model.load(self.folder, replace(self.settings, threads=threads))
        return model.logits_along(prompt, reply, Policy())


@dataclass(frozen=True)
class Transformers(Engine):
    name = "transformers"
    modules = "transformers", "transformers.modeling_utils"
    checkpoint: Path
    dtype: str
    device: str
    lookup: bool = False

    def load(self, threads: int, capacity: int) -> Generate:
        model = self._model(threads)
        return lambda prompt, count, _: (_looked_up_tokens if self.lookup else transformers_tokens)(
            model, prompt, count
        )

    def precision(self) -> str:
        return self.dtype

    def logits_along(self, threads: int, prompt: list[int], reply: list[int]) -> Iterable[ArrayLike]:
        import torch

        model, token_ids = self._model(threads), torch.tensor([prompt + reply[:-1]], device=self.device)
        with torch.inference_mode():
            return list(model(token_ids, logits_to_keep=len(reply)).logits[0].float().cpu().numpy())

    def _model(self, threads: int) -> Any:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        model: Any = AutoModelForCausalLM.from_pretrained(self.checkpoint, dtype=self.dtype, trust_remote_code=False)
        return model.to(self.device)


def transformers_tokens(model: Any, prompt: list[int], count: int) -> Iterator[int]:
    """A bare loop with logits for the last row only, which is faster than `generate`."""
    import torch

    carried: dict[str, Any] = {}
    for _ in range(count):
        with torch.inference_mode():
            output = model(torch.tensor([prompt], device=model.device), logits_to_keep=1, use_cache=True, **carried)
        carried = {name: value for name, value in output.items() if name in ("cache", "past_key_values")}
        prompt = [int(output.logits.argmax())]
        yield prompt[0]


def _looked_up_tokens(model: Any, prompt: list[int], count: int) -> Iterator[int]:
    import torch

    arrived: SimpleQueue[Any] = SimpleQueue()
    settings = {
        "max_new_tokens": count,
        "do_sample": False,
        "repetition_penalty": 1.0,
        "eos_token_id": [model.config.vocab_size],
    }
    streamer, token_ids = (
        SimpleNamespace(put=arrived.put, end=lambda: None),
        torch.tensor([prompt], device=model.device),
    )
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(
            model.generate, token_ids, streamer=streamer, prompt_lookup_num_tokens=LOOKUP_TOKENS, **settings
        )
        done.add_done_callback(lambda _: arrived.put(None))
        every_token = (token for block in iter(arrived.get, None) for token in block.flatten().tolist())
        yield from islice(every_token, len(prompt), len(prompt) + count)
        done.result()


@dataclass(frozen=True)
class GenAi(Engine):
    name = "onnxruntime-genai"
    modules = ("onnxruntime_genai",)
    folder: Path
    weights: str

    def load(self, threads: int, capacity: int) -> Generate:
        import onnxruntime_genai as genai

        model = self._model(threads)

        def tokens(generator: Any, prompt: list[int], count: int) -> Iterator[int]:
            generator.append_tokens(prompt)
            for _ in range(count):
                generator.generate_next_token()
                yield int(generator.get_next_tokens()[0])

        def generate(prompt: list[int], count: int, _: Policy | None) -> Iterator[int]:
            settings, length = genai.GeneratorParams(model), len(prompt) + count
            settings.set_search_options(do_sample=False, repetition_penalty=1, max_length=length, min_length=length)
            return tokens(genai.Generator(model, settings), prompt, count)  # Its caches are made off the clock.

        return generate

    def precision(self) -> str:
        return self.weights

    def logits_along(self, threads: int, prompt: list[int], reply: list[int]) -> Iterable[ArrayLike]:
        import onnxruntime_genai as genai

        settings = genai.GeneratorParams(model := self._model(threads))
        settings.set_search_options(max_length=len(prompt) + len(reply))
        generator = genai.Generator(model, settings)
        for token_ids in step_inputs(prompt, reply):
            generator.append_tokens(token_ids)
            yield generator.get_logits().flatten()

    def _model(self, threads: int) -> Any:
        import onnxruntime_genai as genai

        config = genai.Config(str(self.folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        return genai.Model(config)


@dataclass(frozen=True)
class LlamaCpp(Engine):
    name = "llama.cpp"
    modules = ("llama_cpp",)
    gguf: Path
    weights: str
    layers: int
    hidden_size: int

    def load(self, threads: int, capacity: int) -> Generate:
        model = self._model(threads, capacity)

        def generate(prompt: list[int], count: int, _: Policy | None) -> Iterator[int]:
            model.reset()
            for _step in range(count):
                prompt = [int(self._step(model, prompt).argmax())]
                yield prompt[0]

        return generate

    def precision(self) -> str:
        return self.weights

    def logits_along(self, threads: int, prompt: list[int], reply: list[int]) -> Iterable[ArrayLike]:
        model = self._model(threads, len(prompt) + len(reply))
        return [self._step(model, token_ids).copy() for token_ids in step_inputs(prompt, reply)]

    def _model(self, threads: int, capacity: int) -> Any:
        import llama_cpp

        model = llama_cpp.Llama(
            str(self.gguf),
            n_ctx=capacity,
            n_batch=2048,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=True,
            verbose=False,
        )
        self._require_same_model(model.metadata)
        return model

    @staticmethod
    def _step(model: Any, token_ids: list[int]) -> Any:
        import llama_cpp

        model.eval(token_ids)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))

    def _require_same_model(self, metadata: dict[str, str]) -> None:
        family = metadata["general.architecture"]
        shape = int(metadata[f"{family}.block_count"]), int(metadata[f"{family}.embedding_length"])
        if shape != (self.layers, self.hidden_size):
            raise LazyLLMError(f"{self.gguf} is not this bundle's model")
        if int(metadata["general.file_type"]) not in _GGUF_TYPES[self.weights]:
            raise LazyLLMError(f"the weights in {self.gguf} are not {self.weights}, as the bundle's are")
