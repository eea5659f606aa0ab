PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-openclaw lint soak bench system-packages

demo: $(VENV)/.installed
	@$(BIN)/backstay demo

test: $(VENV)/.dev system-packages
	$(BIN)/pytest --numprocesses 4 --dist worksteal -q -m "not openclaw and not soak"

test-openclaw: $(VENV)/.dev system-packages
	$(BIN)/pytest --numprocesses 2 -q -m openclaw tests/integrations

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.dev system-packages
	$(BIN)/python -m tests.simulation --steps 1000000
	$(BIN)/python -m tests.faults
	$(BIN)/pytest --numprocesses 2 -q -m soak

bench: $(VENV)/.bench system-packages
	$(BIN)/python -m benchmarks.dispatch --chart docs/images/throughput.svg

system-packages:
	@.ci/system-packages

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(INSTALL) --editable ".[dev]"
	@touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) --editable ".[bench]"
	@touch $@
