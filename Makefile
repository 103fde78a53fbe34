PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
EXPORTER_INSTALLED := .venv/exporter-installed
QUIETLY := HF_HUB_DISABLE_PROGRESS_BARS=1

.PHONY: install demo test lint bench gpu-check
install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --no-compile --editable ".[all,dev]"
	touch $@ $(EXPORTER_INSTALLED)

$(EXPORTER_INSTALLED): pyproject.toml
	@echo "Installing the exporter into .venv, with torch"
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet --quiet --no-compile --editable ".[export]"
	@touch $@

engines/manifest.json: | $(EXPORTER_INSTALLED)
	@echo "Downloading SmolLM2-135M (270 MB), and exporting it"
	@$(QUIETLY) $(BIN)/lazyllm-export --model smollm2-135m --out engines/ --target onnxruntime --quantize w8a8 --no-calibrate

demo: engines/manifest.json | $(EXPORTER_INSTALLED)
	@grep -q '"retrieval"' engines/manifest.json || { \
		echo "Downloading a reranker (470 MB), and fitting the pruning to the model"; \
		$(QUIETLY) $(BIN)/lazyllm-calibrate engines/ >/dev/null; }
	@$(BIN)/python samples/demo.py engines/

# Two processes, whose torch threads would otherwise fight over the cores.
# Where bytecode is not written, as in many images, every command that a test starts compiles torch again.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 ORT_DISABLE_TELEMETRY=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED) engines/manifest.json
	$(BIN)/lazyllm-bench engines/ --profile

# Installs nothing, so that it runs on a GPU machine with no network. Without .venv it uses that machine's packages.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py
