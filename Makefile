# Each target sets up what it needs in .venv. Choose the interpreter with: make PYTHON=python3.12 test
PYTHON ?= python3
BIN := .venv/bin
# Which file in benchmarks/ `make benchmark` runs.
NAME := beside_triton
# How many test files run at once. Most of their time is spent waiting.
JOBS := 3

.PHONY: demo test differential lint chaos benchmark bytecode clean

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.dev bytecode
	$(BIN)/python -m pytest --numprocesses=$(JOBS) --dist=loadgroup --no-loadscope-reorder $(ARGS)

differential: .venv/.dev bytecode
	WITH_TRITON=1 $(BIN)/python -m pytest tests/differential tests/test_sequences_beside_triton.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

chaos: .venv/.dev bytecode
	cd tests && ../$(BIN)/python -m chaos.run $(ARGS)

benchmark: .venv/.benchmark bytecode
	$(BIN)/python benchmarks/$(NAME).py $(ARGS)

# As pip does for a wheel. Under PYTHONDONTWRITEBYTECODE, each process would otherwise compile the source again.
bytecode: .venv/.package
	@$(BIN)/python -m compileall -q schemas runtime client scheduler workers gateway cli

clean:
	rm -rf .venv build dist *.egg-info

.venv/.package: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "inferfleet needs Python 3.11 or later; try: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[cpu]'
	touch $@

.venv/.demo: .venv/.package examples/requirements.txt
	$(BIN)/pip install --quiet --requirement examples/requirements.txt
	touch $@

.venv/.dev: .venv/.demo requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

.venv/.benchmark: .venv/.demo benchmarks/requirements.txt
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	touch $@
