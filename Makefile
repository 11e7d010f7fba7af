PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint generated peers benchmarks

demo: $(VENV)/.installed
	$(BIN)/advgen demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

generated: $(VENV)/.installed
	$(BIN)/python -m advgen.synthesizer.showcase
	$(BIN)/python -m advgen.synthesizer.listing docs/attacks.md

# Other attack libraries, for the benchmarks only.
peers: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[timm,hf]"
	$(BIN)/pip install -q --no-deps --upgrade --target .peers -r benchmarks/peers.txt

# The main tables of the docs. ADVGEN_DATA and ADVGEN_ZOO name the models and images.
benchmarks: peers
	$(BIN)/python benchmarks/race.py passes
	$(BIN)/python benchmarks/race.py hard --attack thorough
	$(BIN)/python benchmarks/race.py time
	$(BIN)/python benchmarks/race.py sweep
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/defences.py cifar10
	$(BIN)/python benchmarks/scale.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ $(VENV)/.installed
