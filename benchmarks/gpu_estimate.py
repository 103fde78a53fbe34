"""An estimate on paper, not a measurement: Llama-3.1-8B in float16 on one H100. It needs no GPU.

A decode step reads every weight once, and every sequence's keys and values once. Memory's bandwidth bounds that.
"""

from lazyllm_plugins.paging import PAGE_SLOTS
from lazyllm_runtime.backends.memory import round_up
from lazyllm_runtime.cache.aux_cache import aux_rows
from lazyllm_runtime.cache.kv_pool import KV_SHARE
from lazyllm_runtime.engine.settings import DEFAULT_MAX_SEQUENCES

GPU_BYTES, BYTES_A_SECOND = 80 * 2**30 - 2 * 10**9, 3.35e12
"""An H100 SXM, less an allowance for CUDA's context, scratch memory and the working buffers."""
LAYERS, HIDDEN, KV_WIDTH, MLP_WIDTH, VOCAB, CONTEXT, NUMBER_BYTES = 32, 4096, 8 * 128, 14336, 128256, 131072, 2
NEW_TOKENS = 256


def main() -> None:
    table = VOCAB * HIDDEN * NUMBER_BYTES
    layers = LAYERS * HIDDEN * (2 * HIDDEN + 2 * KV_WIDTH + 3 * MLP_WIDTH) * NUMBER_BYTES
    token, state = LAYERS * 2 * KV_WIDTH * NUMBER_BYTES, HIDDEN * NUMBER_BYTES
    budget = int(KV_SHARE * (GPU_BYTES - layers - 2 * table))

    def tokens_a_second(sequences: int, tokens: int) -> str:
        """The embedding is looked up, and not read whole."""
        return f"{sequences * BYTES_A_SECOND / (layers + table + sequences * tokens * token):,.0f}"

    print(f"Weights {(layers + 2 * table) / 1e9:.1f} GB, KV pool {budget / 1e9:.1f} GB")
    print(f"If each took a whole context, {budget // (CONTEXT * (token + state))} sequences would fit")
    print(f"| Tokens a sequence | Sequences that fit | Tokens/s: one | {DEFAULT_MAX_SEQUENCES} | All that fit |")
    for tokens in 1024, 4096, 32768:
        states = round_up(aux_rows(tokens - NEW_TOKENS, NEW_TOKENS), PAGE_SLOTS)
        fitting = budget // (tokens * token + states * state)
        rates = (
            tokens_a_second(count, tokens) if count <= fitting else "" for count in (1, DEFAULT_MAX_SEQUENCES, fitting)
        )
        print(f"| {tokens:,} | {fitting} | {' | '.join(rates)} |")


if __name__ == "__main__":
    main()
