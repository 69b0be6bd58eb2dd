# Each target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
ARGS ?=

BIN := $(VENV)/bin

.PHONY: demo test lint benchmark

demo: $(VENV)/.package
	$(BIN)/python -m inductor_ext.demo

test: $(VENV)/.tools
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p inductor_ext

benchmark: $(VENV)/.tools
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile "$(TORCH)" --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.package
	$(BIN)/python -m pip install --no-compile "$(TORCH)" --editable ".[test,lint]"
	touch $@
