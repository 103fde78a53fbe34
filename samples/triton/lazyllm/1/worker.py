"""Answers model.py, a line of JSON for a line."""

import json
import sys

from lazyllm_runtime import LLM, LazyLLMError

with LLM(sys.argv[1], device=sys.argv[2], prefix_cache_mb=512) as llm:
    print("{}", flush=True)
    for line in sys.stdin:
        try:
            reply = {"text": llm.generate(**json.loads(line)).text}
        except LazyLLMError as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), flush=True)
