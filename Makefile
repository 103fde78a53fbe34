PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test lint bench
install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --editable ".[all,dev]"
	touch $@

engines/manifest.json: | $(INSTALLED)
	$(BIN)/lazyllm-export --model smollm2-135m --out engines/

demo: engines/manifest.json
	$(BIN)/python samples/demo.py engines/

test: $(INSTALLED)
	$(BIN)/python -m pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: engines/manifest.json
	$(BIN)/python benchmarks/speed.py engines/
