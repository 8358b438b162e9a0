PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: setup demo test test-slow gpu-test gpu-test-slow manual lint options families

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
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not manual and not slow"

test-slow: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m slow

# With the active Python, since a GPU machine brings its own build of torch.
GPU_TESTS := PYTHONPATH=src:$$PYTHONPATH OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 \
	$(PYTHON) -m pytest --numprocesses auto --maxschedchunk 1 \
	tests/gpu tests/kernels tests/engine/test_placements.py tests/vision/test_two_way_attention.py

gpu-test:
	$(GPU_TESTS) -m "not slow"

gpu-test-slow:
	$(GPU_TESTS) -m slow

manual: setup
	$(BIN)/python -m pytest --numprocesses 2 -m manual tests/test_docs.py

options: setup
	$(BIN)/python scripts/generate_options.py

families: setup
	nice $(BIN)/python scripts/families.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
