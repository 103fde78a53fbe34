PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test lint bench gpu-check
install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --no-compile --editable ".[all,dev]"
	touch $@

engines/manifest.json: | $(INSTALLED)
	$(BIN)/lazyllm-export --model smollm2-135m --out engines/

demo: engines/manifest.json
	grep -q '"retrieval"' engines/manifest.json || $(BIN)/lazyllm-calibrate engines/
	$(BIN)/python samples/demo.py engines/

# Two processes, whose torch threads would otherwise fight over the cores.
# Where bytecode is not written, as in many images, every command that a test starts compiles torch again.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 ORT_DISABLE_TELEMETRY=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: engines/manifest.json
	$(BIN)/lazyllm-bench engines/ --profile

# Installs nothing, so that it runs on a GPU machine with no network. Without .venv it uses that machine's packages.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py
