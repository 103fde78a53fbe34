#!/usr/bin/env bash
# Run one layer under Polygraphy on real activations:  samples/polygraphy_layer.sh engines/ 3
# Further arguments go to `polygraphy run`.
set -euo pipefail
bundle=$1 layer=$2
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# Polygraphy's default inputs are random, which makes no sense for rows, positions and slots.
lazyllm-diff "$bundle" --device cpu --layer "$layer" --save-inputs "$scratch/inputs.json"

graph=$(python -c 'import json, sys
print(json.load(open(sys.argv[1]))["files"][f"layer_{int(sys.argv[2]):02d}.onnx"]["name"])' "$bundle/manifest.json" "$layer")
polygraphy run "$bundle/$graph" --onnxrt --load-inputs "$scratch/inputs.json" --validate "${@:3}"
