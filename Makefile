PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint generated peers

demo: $(VENV)/.installed
	$(BIN)/advgen demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

generated: $(VENV)/.installed
	$(BIN)/python -m advgen.synthesizer.showcase

# Other attack libraries, for the benchmarks only.
peers: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[timm]"
	$(BIN)/pip install -q --no-deps --upgrade --target .peers -r benchmarks/peers.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ $(VENV)/.installed
