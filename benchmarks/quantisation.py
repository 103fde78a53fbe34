"""How far quantised bundles' predictions move from a floating-point one's, token by token along a text."""

import argparse
from pathlib import Path

import numpy as np

from lazyllm_runtime import Policy
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model

CONTEXT = 64


def log_probabilities(bundle: Path, text: str, count: int) -> tuple[np.ndarray, list[int]]:
    model = Model.load(bundle, EngineSettings())
    tokens = model.encoder.encode(text[: 8 * (CONTEXT + count)])[: CONTEXT + count]
    following = tokens[CONTEXT:]
    logits = np.array(model.logits_along(tokens[:CONTEXT], following, Policy()))
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True)), following


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+", help="the floating-point one first")
    parser.add_argument("--tokens", type=int, default=600)
    options = parser.parse_args()
    text, exact = options.text.read_text(encoding="utf-8-sig"), None
    for bundle in options.bundles:
        found, following = log_probabilities(bundle, text, options.tokens)
        exact = found if exact is None else exact
        perplexity = np.exp(-found[np.arange(len(following)), following].mean())
        divergence = (np.exp(exact) * (exact - found)).sum(1).mean()
        same = (found.argmax(1) == exact.argmax(1)).mean()
        print(f"{bundle}: perplexity {perplexity:.2f}, KL divergence {divergence:.4f}, same best token {same:.1%}")


if __name__ == "__main__":
    main()
