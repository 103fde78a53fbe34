"""Export one palette precision twice, from the same text: only rounded, and with each layer trained by eDKM as well.

Compare the two bundles with quantisation.py.
"""

import argparse
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

from lazyllm_export import export
from lazyllm_export.fitting import layerwise, training

NO_LIMIT = 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the bundles rounded/ and trained/")
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--quantize", default="palette3")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--seconds-a-layer", type=float, default=90)
    options = parser.parse_args()

    def train(palettes, run, exact, _):
        training.train_palettes(palettes, run, exact, perf_counter() + options.seconds_a_layer)

    ways = {
        "rounded": patch.object(layerwise.LayerwiseFit, "_trained", lambda *_: None),
        "trained": patch.object(layerwise, "train_palettes", train),
    }
    for name, way in ways.items():
        began, out = perf_counter(), options.folder / name
        with way:  # With no deadline, the model writes the same text both times.
            export(options.model, out, quantize=options.quantize, fit_tokens=options.tokens, time_budget=NO_LIMIT)
        print(f"{name}: {(perf_counter() - began) / 60:.1f} minutes", flush=True)


if __name__ == "__main__":
    main()
