# Each target sets up what it needs in .venv. Choose the interpreter with: make PYTHON=python3.12 test
PYTHON ?= python3
BIN := .venv/bin
# Which module in benchmarks/ `make benchmark` runs.
NAME := speed
# How many test files run at once. They are bound by CPU: this many keep two cores busy while some wait for a timer.
JOBS := 3
PYTEST = $(BIN)/python -m pytest --numprocesses=$(JOBS) --dist=loadgroup --no-loadscope-reorder
# Most of the frameworks' files are never imported, so Python compiles each at its first use and keeps the result.
INSTALL := pip install --quiet --no-compile
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo test test-all differential lint chaos fuzz soak doctor benchmark gpu clean

demo: .venv/.demo
	$(BIN)/python examples/demo.py

# tests/conftest.py lists what the core leaves out.
test: .venv/.dev
	$(PYTEST) --core $(ARGS)

test-all: .venv/.all
	$(PYTEST) $(ARGS)

differential: .venv/.dev
	WITH_TRITON=1 $(BIN)/python -m pytest tests/differential $(ARGS)

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

chaos: .venv/.dev
	cd tests && ../$(BIN)/python -m chaos.run $(ARGS)

fuzz: .venv/.fuzz
	cd tests && ../$(BIN)/python -m fuzz.run $(ARGS)

soak: .venv/.all
	cd tests && ../$(BIN)/python -m soak.run $(ARGS)

doctor: .venv/.dev
	ON_QUIET_MACHINE=1 $(BIN)/python -m pytest tests/commands/test_doctor_alone.py $(ARGS)

benchmark: .venv/.benchmark
	cd benchmarks && ../$(BIN)/python -m $(NAME) $(ARGS)

# The extras cpu and gpu cannot share a venv.
gpu: BIN := .venv-gpu/bin
gpu: .venv-gpu/.installed
	$(BIN)/python -m pytest -m gpu tests/gpu
	$(BIN)/python benchmarks/against_bare.py --gpu $(ARGS)

clean:
	rm -rf .venv .venv-gpu build dist *.egg-info

define make_venv
@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "inferfleet needs Python 3.11 or later; try: make PYTHON=python3.11")'
test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
endef

.venv/.package: pyproject.toml
	$(make_venv)
	$(BIN)/pip install --quiet --editable '.[cpu]'
	touch $@

.venv/.demo: .venv/.package examples/requirements.txt
	$(BIN)/$(INSTALL) --requirement examples/requirements.txt
	touch $@

.venv/.dev: .venv/.demo requirements-dev.txt
	$(BIN)/$(INSTALL) --requirement requirements-dev.txt
	touch $@

.venv/.all: .venv/.dev requirements-all.txt
	$(BIN)/$(INSTALL) --requirement requirements-dev.txt --requirement requirements-all.txt
	touch $@

.venv/.fuzz: .venv/.all
	$(BIN)/$(INSTALL) atheris
	touch $@

.venv/.benchmark: .venv/.demo benchmarks/requirements.txt
	$(BIN)/$(INSTALL) --requirement benchmarks/requirements.txt
	touch $@

.venv-gpu/.installed: pyproject.toml
	$(make_venv)
	$(@D)/bin/$(INSTALL) --editable '.[gpu,llm,tensorrt,torch]' 'tritonclient[http]' huggingface-hub hypothesis onnx psutil \
		pytest pytest-asyncio pytest-timeout pytest-xdist safetensors
	touch $@
