"""How each engine loads and generates, at its best settings. These run in worker processes."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lazyllm_runtime import LazyLLMError, Policy
from lazyllm_runtime.engine.settings import DEFAULT_MAX_SEQUENCES, EngineSettings
from lazyllm_runtime.model import Model

Generate = Callable[[list[int], int, Policy | None], Iterator[int]]
"""(prompt, count, our policy) -> that many greedy tokens, past any end token. The first `next` starts the clock."""

_GGUF_TYPES = {"float32": (0,), "float16": (1,), "bfloat16": (32,), "int8": (7,), "int4": (2, 3, 14, 15, 25, 30)}
"""Values of `general.file_type`."""


class Engine(ABC):
    name: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]
    """Imported before the load is timed. The first gives the version."""
    batches: ClassVar[bool] = False
    """Whether several threads may generate at once."""

    @abstractmethod
    def load(self, threads: int, capacity: int) -> Generate: ...


@dataclass(frozen=True)
class Ours(Engine):
    name = "lazyllm"
    modules = "onnxruntime", "onnx"
    batches = True
    folder: Path
    backend: str | None
    device: str | None
    max_sequences: int = DEFAULT_MAX_SEQUENCES

    def load(self, threads: int, capacity: int) -> Generate:
        model = Model.load(
            self.folder, EngineSettings(self.backend, self.device, threads, max_sequences=self.max_sequences)
        )
        model.end_token_ids = []

        def generate(prompt: list[int], count: int, policy: Policy | None) -> Iterator[int]:
            yield from (chunk.token_id for chunk in model.engine.stream(model.generation(prompt, count, policy)))

        return generate


@dataclass(frozen=True)
class Transformers(Engine):
    name = "transformers"
    modules = "transformers", "transformers.modeling_utils"
    checkpoint: Path
    dtype: str
    device: str

    def load(self, threads: int, capacity: int) -> Generate:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        model: Any = AutoModelForCausalLM.from_pretrained(self.checkpoint, dtype=self.dtype, trust_remote_code=False)
        model.to(self.device)
        return lambda prompt, count, _: transformers_tokens(model, prompt, count)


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


@dataclass(frozen=True)
class GenAi(Engine):
    name = "onnxruntime-genai"
    modules = ("onnxruntime_genai",)
    folder: Path

    def load(self, threads: int, capacity: int) -> Generate:
        import onnxruntime_genai as genai

        config = genai.Config(str(self.folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        model = genai.Model(config)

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


@dataclass(frozen=True)
class LlamaCpp(Engine):
    name = "llama.cpp"
    modules = ("llama_cpp",)
    gguf: Path
    precision: str
    layers: int
    hidden_size: int

    def load(self, threads: int, capacity: int) -> Generate:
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

        def generate(prompt: list[int], count: int, _: Policy | None) -> Iterator[int]:
            model.reset()
            for _step in range(count):
                model.eval(prompt)
                logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
                prompt = [int(logits.argmax())]
                yield prompt[0]

        return generate

    def _require_same_model(self, metadata: dict[str, str]) -> None:
        family = metadata["general.architecture"]
        shape = int(metadata[f"{family}.block_count"]), int(metadata[f"{family}.embedding_length"])
        if shape != (self.layers, self.hidden_size):
            raise LazyLLMError(f"{self.gguf} is not this bundle's model")
        if int(metadata["general.file_type"]) not in _GGUF_TYPES[self.precision]:
            raise LazyLLMError(f"the weights in {self.gguf} are not {self.precision}, as the bundle's are")
