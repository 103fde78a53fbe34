"""Export one palette precision twice, from the same text: only rounded, and with each layer trained by eDKM as well.

The training gets more text and more passes than an export gives it. Compare the two bundles with quantisation.py.
"""

import argparse
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

from lazyllm_export import export
from lazyllm_export.fitting import fit, layerwise, text, training

NO_LIMIT = 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the bundles rounded/ and trained/")
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--quantize", default="palette3")
    parser.add_argument("--sequences", type=int, default=256, help="of 128 tokens")
    parser.add_argument("--seconds-a-layer", type=float, default=90)
    parser.add_argument("--rate", type=float, default=0.05, help="of learning, as a share of the gap between centroids")
    options, written = parser.parse_args(), []

    def same_text(*arguments):
        if not written:
            written.append(text.sampled_tokens(*arguments))
        return written[0]

    def train(palettes, run, exact, _):
        training.train_palettes(palettes, run, exact, perf_counter() + options.seconds_a_layer)

    def export_as(name: str) -> None:
        began = perf_counter()
        export(options.model, options.folder / name, quantize=options.quantize, time_budget=NO_LIMIT)
        print(f"{name}: {(perf_counter() - began) / 60:.1f} minutes", flush=True)

    with patch.object(text, "_SEQUENCES", options.sequences), patch.object(fit, "sampled_tokens", same_text):
        with patch.object(layerwise.LayerwiseFit, "_trained", lambda *_: None):
            export_as("rounded")
        longer = patch.multiple(training, _MOST_EPOCHS=NO_LIMIT, _WEIGHT_RATE=options.rate)
        with longer, patch.object(layerwise, "train_palettes", train):
            export_as("trained")


if __name__ == "__main__":
    main()
