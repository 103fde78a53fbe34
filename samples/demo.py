"""Ask about a long, made-up log with and without pruning: python samples/demo.py engines/"""

import sys
from pathlib import Path

from lazyllm_runtime import LLM

text = Path(__file__).with_name("long.txt").read_text(encoding="utf-8").strip()
llm = LLM(sys.argv[1])
llm.generate(text[:2000], max_new_tokens=2, policy="dense")  # A warm-up, so that the first policy is not penalised.

print(text.splitlines()[-1])
print("The log says:", next(sentence for sentence in text.replace("\n", ". ").split(". ") if "spare key" in sentence))
for policy in "dense", "default":
    answer = llm.generate([{"role": "user", "content": text}], max_new_tokens=32, policy=policy)
    stats = answer.stats
    print(f"\n{policy}: {answer.text.strip()}")
    print(
        f"  first token {stats.ttft_s:.2f} s, whole answer {stats.total_s:.2f} s, "
        f"{stats.prompt_computed:.0%} of the work on {stats.prompt_tokens} prompt tokens, by the route {stats.route!r}"
    )
