PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint docs tutorials refresh-tutorials

demo: $(READY)
	@$(BIN)/sc-cirrl demo

# One thread for each test process: OpenMP threads that share cores spend their time waiting for each other.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/sphinx-build -q -W --keep-going docs docs/_build/html

tutorials: $(READY)
	$(BIN)/python tutorials/run.py

refresh-tutorials: $(READY)
	$(BIN)/python tutorials/run.py --refresh

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
