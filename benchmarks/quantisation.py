"""How far quantised bundles' predictions move from a floating-point one's, token by token along texts."""

import argparse
from pathlib import Path

import numpy as np

from lazyllm_runtime import Policy
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model


def log_probabilities(model: Model, tokens: list[int], context: int) -> np.ndarray:
    logits = np.array(model.logits_along(tokens[:context], tokens[context:], Policy()))
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+", help="the floating-point one first")
    parser.add_argument("--text", type=Path, action="append", required=True)
    parser.add_argument("--context", type=int, default=300, help="tokens to prefill")
    parser.add_argument("--tokens", type=int, default=200, help="tokens to predict after them")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--kv-cache-dtypes", nargs="+", help="one for each bundle, in place of auto")
    options = parser.parse_args()
    count, exact = options.context + options.tokens, {}
    for bundle, dtype in zip(options.bundles, options.kv_cache_dtypes or ["auto"] * len(options.bundles), strict=True):
        model = Model.load(bundle, EngineSettings(threads=options.threads, kv_cache_dtype=dtype))
        figures = []
        for path in options.text:
            tokens = model.encoder.encode(path.read_text(encoding="utf-8-sig")[: 8 * count])[:count]
            found, following = log_probabilities(model, tokens, options.context), tokens[options.context :]
            reference = exact.setdefault(path, found)
            perplexity = np.exp(-found[np.arange(len(following)), following].mean())
            divergence = (np.exp(reference) * (reference - found)).sum(1).mean()
            same = (found.argmax(1) == reference.argmax(1)).mean()
            print(f"{bundle}, {dtype}, {path}: ", end="")
            print(f"perplexity {perplexity:.2f}, KL {divergence:.4f}, same best token {same:.1%}")
            figures.append((divergence, same))
        divergence, same = np.mean(figures, 0)
        print(f"{bundle}, {dtype}, the mean: KL {divergence:.4f}, same best token {same:.1%}", flush=True)
        model.engine.close()


if __name__ == "__main__":
    main()
