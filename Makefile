PYTHON ?= python3
VENV ?= .venv
# The extras, and any pins. `nnx` holds JAX to a version on which Flax's nnx imports.
INSTALL ?= ".[nnx,test,demo]"
BIN = $(VENV)/bin

.PHONY: demo test test-large lint docs notebooks bench h100 gpu

demo: $(VENV)/installed
	$(BIN)/python notebooks/quickstart.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m "not large"

test-large: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m large

lint: $(VENV)/installed
	$(BIN)/pip install -q -e ".[lint]"
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/users_script.py
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/installed
	$(BIN)/pip install -q -e ".[docs]"
	$(BIN)/mkdocs build --strict

notebooks: $(VENV)/installed
	$(BIN)/pip install -q -e ".[notebooks]"
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter execute --inplace --NbClientApp.log_level=WARN notebooks/*.ipynb

bench: $(VENV)/installed
	$(BIN)/pip install -q -e ".[peers]"
	$(BIN)/python -m benchmarks $(SUITES)

# Needs Python 3.12 and 5 GB, but no GPU.
h100:
	$(MAKE) .venv-h100/installed VENV=.venv-h100 INSTALL='".[h100]"'
	JAX_PLATFORMS=cpu .venv-h100/bin/python -m benchmarks.h100

gpu:
	$(MAKE) .venv-gpu/installed VENV=.venv-gpu INSTALL='".[nnx,test,peers]" "jax[cuda13]"'
	.venv-gpu/bin/python -c 'import jax; jax.devices("gpu")'
	$(MAKE) test test-large bench VENV=.venv-gpu

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e $(INSTALL)
	touch $@
