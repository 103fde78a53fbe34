"""OpenVINO GenAI's continuous-batching pipeline, which has its paged attention."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import ArrayLike

from lazyllm_runtime import Policy
from lazyllm_tools.bench.engines import LOOKUP_TOKENS, Engine, Generate, step_inputs

MODEL_FILE = "openvino_model.xml"
_BATCHED_TOKENS = 1024


@dataclass(frozen=True)
class OpenVino(Engine):
    name = "openvino-genai"
    modules = "openvino_genai", "openvino"
    batches = True
    folder: Path
    lookup: bool = False

    def load(self, threads: int, capacity: int) -> Generate:
        import openvino_genai as genai
        from openvino import Tensor

        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = _BATCHED_TOKENS, False
        properties = {"INFERENCE_NUM_THREADS": threads} | ({"prompt_lookup": True} if self.lookup else {})
        pipeline = genai.ContinuousBatchingPipeline(self.folder, scheduler, "CPU", properties)
        drafting = {"num_assistant_tokens": LOOKUP_TOKENS, "max_ngram_size": 3} if self.lookup else {}
        arrivals: SimpleQueue[tuple[Any, Any, SimpleQueue[int | Exception]]] = SimpleQueue()
        threading.Thread(target=_step_for_ever, args=(pipeline, arrivals), daemon=True).start()

        def generate(prompt: list[int], new_tokens: int, _: Policy | None) -> Iterator[int]:
            tokens: SimpleQueue[int | Exception] = SimpleQueue()
            settings = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, **drafting)
            arrivals.put((Tensor(np.array([prompt])), settings, tokens))
            for _token in range(new_tokens):
                if isinstance(token := tokens.get(), Exception):
                    raise token
                yield token

        return generate

    def precision(self) -> str:
        from openvino import Core

        arithmetic = Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        return f"{weight_type(self.folder)} weights, {arithmetic}"

    def logits_along(self, threads: int, prompt: list[int], reply: list[int]) -> Iterable[ArrayLike]:
        """The pipeline gives no logits, so this runs its model directly, with the same settings."""
        from openvino import Core

        model = Core().compile_model(self.folder / MODEL_FILE, "CPU", {"INFERENCE_NUM_THREADS": threads})
        request, length = model.create_infer_request(), 0
        for token_ids in step_inputs(prompt, reply):
            positions, length = np.arange(length, length + len(token_ids)), length + len(token_ids)
            inputs = {
                "input_ids": np.array([token_ids]),
                "attention_mask": np.ones((1, length), np.int64),
                "position_ids": positions[None],
                "beam_idx": np.zeros(1, np.int32),
            }
            yield request.infer({each.any_name: inputs[each.any_name] for each in model.inputs})["logits"][0, -1]


def weight_type(folder: Path) -> str:
    """The one that most of the bytes have."""
    sizes: Counter[str] = Counter()
    for constant in ElementTree.parse(folder / MODEL_FILE).iterfind(".//layer[@type='Const']/data"):
        sizes[constant.get("element_type", "")] += int(constant.get("size", 0))
    return max(sizes, key=sizes.__getitem__, default="no")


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
