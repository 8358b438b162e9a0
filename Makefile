PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint options

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,math,peers,tensorboard,wandb]'
	touch $@

demo: setup
	$(BIN)/snugfit demo

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

options: setup
	$(BIN)/python scripts/generate_options.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
