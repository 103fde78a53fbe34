"""How many sampled answers fit their schemas, and what a grammar costs a decode step."""

import argparse
import json

import jsonschema
from schemas import SCHEMAS

from lazyllm_runtime import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--answers", type=int, default=22, help="for each schema")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    llm, valid, finished, seconds = LLM(options.bundle, threads=options.threads), 0, 0, {"held": 0.0, "free": 0.0}
    for name, schema in SCHEMAS.items():
        chat = [{"role": "user", "content": f"Describe {name} in JSON, with this schema: {json.dumps(schema)}"}]
        shaped = {"type": "json_schema", "json_schema": {"schema": schema}}
        for out in llm.generate_batch([chat], 96, temperature=1, seed=0, n=options.answers, response_format=shaped):
            if out.finish_reason == "stop":
                finished += 1
                valid += jsonschema.Draft202012Validator(schema).is_valid(json.loads(out.text))
        # Without drafts, which would hide the cost.
        held = llm.generate(chat, 48, temperature=1, seed=0, response_format=shaped, speculate="off")
        free = llm.generate(chat, len(held.token_ids), temperature=1, seed=0, ignore_eos=True, speculate="off")
        for kind, out in ("held", held), ("free", free):
            seconds[kind] += out.stats.total_s - out.stats.ttft_s
    print(f"{valid} of {finished} answers that finished are valid, of {options.answers * len(SCHEMAS)} sampled")
    print(f"Decoding under a grammar takes {seconds['held'] / seconds['free']:.3f} times as long")


if __name__ == "__main__":
    main()
