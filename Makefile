PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OLDEST := .tools/oldest
GECKODRIVER := $(CURDIR)/.tools/geckodriver
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 3 --dist worksteal -q

.PHONY: demo docs test test-firefox test-openclaw test-recipes test-slow test-versions lint soak bench system-packages

demo: $(VENV)/.installed
	@$(BIN)/backstay demo

test: $(VENV)/.dev system-packages
	$(PYTEST) -m "not (slow or openclaw or recipes or soak)"

test-slow: $(VENV)/.dev system-packages
	$(PYTEST) -m "slow and not (openclaw or recipes or soak)"

test-firefox: $(VENV)/.dev system-packages
	@command -v geckodriver >/dev/null || test -x $(GECKODRIVER)/bin/geckodriver \
		|| micromamba create --yes --quiet --prefix $(GECKODRIVER) --channel conda-forge geckodriver
	PATH="$$PATH:$(GECKODRIVER)/bin" TEST_BROWSER=firefox $(BIN)/pytest -q tests/console/test_browser*.py

test-openclaw: $(VENV)/.dev system-packages
	$(BIN)/pytest --numprocesses 2 -q -m openclaw tests/integrations

test-recipes: $(VENV)/.dev system-packages
	$(BIN)/pytest --numprocesses 2 -q -m recipes tests/recipes

test-versions: $(OLDEST)/.installed system-packages
	PYTHONPATH=$(CURDIR)/src $(OLDEST)/bin/pytest --numprocesses 2 -q -k "not postgres" tests/integrations/frameworks

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/zensical build --clean --strict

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

# The oldest version of each framework that its extra admits, with whatever else pip picks to go with it.
$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(PYTHON) .ci/oldest-versions > $(OLDEST)/pins.txt
	$(OLDEST)/bin/python -m pip install --quiet --disable-pip-version-check --constraint $(OLDEST)/pins.txt --editable ".[dev]"
	@touch $@

$(VENV)/.docs: $(VENV)/.installed
	$(INSTALL) --editable ".[docs]"
	@touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) --editable ".[bench]"
	@touch $@
