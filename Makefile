PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: setup demo test manual lint options

setup: .venv/installed

.venv/package: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed: .venv/package
	$(INSTALL) '.[dev,math,peers,tensorboard,wandb]'
	touch $@

demo: .venv/package
	$(BIN)/snugfit demo

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not manual"

manual: setup
	$(BIN)/python -m pytest --numprocesses 2 -m manual tests/test_docs.py

options: setup
	$(BIN)/python scripts/generate_options.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
