"""Two requests on a long, made-up log, each without pruning and with it: python samples/demo.py engines/"""

import sys
from pathlib import Path
from textwrap import shorten

from lazyllm_runtime import LLM

LOG = Path(__file__).with_name("long.txt").read_text(encoding="utf-8").strip().rpartition("\n\n")[0]


def compare(llm, chat):
    """Prints both answers, and returns the pruned one's figures."""
    dense, pruned = (llm.generate(chat, max_new_tokens=32, policy=policy) for policy in ("dense", "default"))
    for name, answer in ("Unpruned", dense), ("Pruned", pruned):
        print(f"  {name + ':':9} first token in {answer.stats.ttft_s:.2f} s. {shorten(answer.text, 120)}")
    return pruned.stats


def about_the_log(request):
    return [{"role": "user", "content": f"{LOG}\n\n{request}"}]


llm = LLM(sys.argv[1])
llm.generate(about_the_log("Where is the spare key to the lighthouse?"), max_new_tokens=2)  # A warm-up.

question = "Where is the duplicate key for the light tower stored?"
print(f"\n1. Choosing passages, for a reworded question: {question}")
stats = compare(llm, chat := about_the_log(question))
passages = llm.preview(chat).passages
ending = max(passages, key=lambda passage: passage.score or 0).text.rpartition(". ")[2]
print(f"  {sum(each.kept for each in passages)} of {len(passages)} passages stayed. The best ends: {ending}")
print(f"  That left {stats.prompt_computed:.0%} of the work on {stats.prompt_tokens} tokens.")

request = "Summarise the log."
print(f"\n2. LazyLLM's cuts, for a request that needs the whole text: {request}")
stats = compare(llm, about_the_log(request))
by_layer = stats.prefill_tokens_per_layer
revived = round(stats.prompt_computed * stats.prompt_tokens * len(by_layer)) - sum(by_layer)
print(f"  Before the first token, the first layer computed {by_layer[0]} tokens and the last {by_layer[-1]}.")
print(f"  Later tokens needed some that were cut, and revived them from the Aux Cache: {revived} tokens x layers.")
