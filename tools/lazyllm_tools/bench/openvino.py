"""OpenVINO GenAI's continuous-batching pipeline, which has its paged attention."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from lazyllm_runtime import Policy
from lazyllm_tools.bench.engines import Engine, Generate

_BATCHED_TOKENS = 1024


@dataclass(frozen=True)
class OpenVino(Engine):
    name = "openvino-genai"
    modules = "openvino_genai", "openvino"
    batches = True
    folder: Path

    def load(self, threads: int, capacity: int) -> Generate:
        import openvino_genai as genai
        from openvino import Tensor

        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = _BATCHED_TOKENS, False
        pipeline = genai.ContinuousBatchingPipeline(self.folder, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads})
        arrivals: SimpleQueue[tuple[Any, Any, SimpleQueue[int | Exception]]] = SimpleQueue()
        threading.Thread(target=_step_for_ever, args=(pipeline, arrivals), daemon=True).start()

        def generate(prompt: list[int], new_tokens: int, _: Policy | None) -> Iterator[int]:
            tokens: SimpleQueue[int | Exception] = SimpleQueue()
            settings = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
            arrivals.put((Tensor(np.array([prompt])), settings, tokens))
            for _token in range(new_tokens):
                if isinstance(token := tokens.get(), Exception):
                    raise token
                yield token

        return generate


def _step_for_ever(pipeline: Any, arrivals: SimpleQueue[tuple[Any, Any, SimpleQueue[int | Exception]]]) -> None:
    readers: dict[SimpleQueue[int | Exception], Any] = {}
    request_ids = count()
    while True:
        try:
            while not (arrivals.empty() and pipeline.has_non_finished_requests()):
                prompt, settings, tokens = arrivals.get()
                readers[tokens] = None
                readers[tokens] = pipeline.add_request(next(request_ids), prompt, settings)
            pipeline.step()
            for tokens, handle in list(readers.items()):
                while handle.can_read():
                    for token in handle.read()[0].generated_ids:
                        tokens.put(token)
                if handle.get_status().name != "RUNNING":
                    tokens.put(RuntimeError(f"its request ended as {readers.pop(tokens).get_status().name}"))
        except Exception as error:  # Its readers report it.
            while readers:
                readers.popitem()[0].put(error)
