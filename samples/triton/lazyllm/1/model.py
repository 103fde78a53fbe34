"""A model for Triton's Python back end. That needs NumPy 1 and lazyllm-trt NumPy 2, so the LLM runs in worker.py.

LAZYLLM_PYTHON=$PWD/.venv/bin/python LAZYLLM_BUNDLE=$PWD/engines tritonserver --model-repository samples/triton
"""

import json
import os
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        device = f"cuda:{args['model_instance_device_id']}" if args["model_instance_kind"] == "GPU" else "cpu"
        python, bundle = os.environ["LAZYLLM_PYTHON"], os.environ["LAZYLLM_BUNDLE"]
        command = [python, "-I", Path(__file__).with_name("worker.py"), bundle, device]
        self.worker = Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        self.receive()  # Triton calls the model ready once it has loaded.

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        prompt, limit = (triton.get_input_tensor_by_name(request, name) for name in ("text_input", "max_tokens"))
        asked = {"prompt": prompt.as_numpy()[0].decode(errors="surrogateescape")}
        if limit is not None:
            asked["max_new_tokens"] = int(limit.as_numpy()[0])
        print(json.dumps(asked), file=self.worker.stdin, flush=True)
        reply = self.receive()
        if "error" in reply:
            return triton.InferenceResponse([], triton.TritonError(reply["error"]))
        return triton.InferenceResponse([triton.Tensor("text_output", np.array([reply["text"].encode()], object))])

    def receive(self):
        if not (line := self.worker.stdout.readline()):
            raise triton.TritonModelException("the lazyllm-trt worker has ended; the log has the cause")
        return json.loads(line)

    def finalize(self):
        self.worker.communicate()
