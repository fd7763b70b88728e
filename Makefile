# Each target does its own set-up, in .venv. TEXT=my.txt gives the demo your text, and
# TORCH=torch chooses the newest release in place of the one that the tests are run on.
PYTHON ?= python3
TORCH ?= torch==2.16.0
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.examples
	$(BIN)/python examples/pretrain.py --config configs/pretrain.yaml $(if $(TEXT),--data.file "$(TEXT)")

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal
	$(BIN)/pytest -n 2 --dist worksteal --second-device

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python benchmarks/metric.py
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/once.py
	$(BIN)/python benchmarks/commands.py

.venv/.examples .venv/.dev: .venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
