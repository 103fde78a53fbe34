"""A model for Triton's Python back end: LAZYLLM_BUNDLE=$PWD/engines tritonserver --model-repository samples/triton"""

import os

import numpy as np
import triton_python_backend_utils as triton

from lazyllm_runtime import LLM, LazyLLMError


class TritonPythonModel:
    def initialize(self, args):
        device = f"cuda:{args['model_instance_device_id']}" if args["model_instance_kind"] == "GPU" else "cpu"
        self.llm = LLM(os.environ["LAZYLLM_BUNDLE"], device=device, prefix_cache_mb=512)

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        prompt, limit = (triton.get_input_tensor_by_name(request, name) for name in ("text_input", "max_tokens"))
        try:
            text = self.llm.generate(prompt.as_numpy()[0].decode(), 32 if limit is None else limit.as_numpy()[0]).text
        except (LazyLLMError, UnicodeDecodeError) as error:
            return triton.InferenceResponse([], triton.TritonError(str(error)))
        return triton.InferenceResponse([triton.Tensor("text_output", np.array([text.encode()], object))])

    def finalize(self):
        self.llm.close()
