"""Stream a sampled answer under a schedule of your own: python samples/stream.py engines/"""

import sys

from lazyllm_runtime import LLM, Cut, Policy

llm = LLM(sys.argv[1])
policy = Policy([Cut(layer=2, keep=0.9), Cut(layer=4, keep=0.7)])
messages = [{"role": "user", "content": "Describe a harbour at dawn."}]
for chunk in llm.stream(messages, max_new_tokens=60, policy=policy, temperature=0.7, seed=1, stop="\n\n"):
    print(chunk.text, end="", flush=True)
    if chunk.completion:
        print(f"\n\n{chunk.completion.stats}")
