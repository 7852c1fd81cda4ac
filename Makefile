PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Many tests wait for servers and processes, so more of them run at once than there are cores.
PYTEST = $(BIN)/python $(RUN) -m pytest --numprocesses 4 --dist worksteal

.PHONY: install test test-all coverage test-quick lint run demo screenshot bench chaos soak interop

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

test: install
	$(PYTEST) -m "not slow" $(ARGS)

# Also chaos, upgrades, the browser, the docs' examples, packaging and the longest faults.
test-all: install
	$(PYTEST) $(ARGS)

# Every process that the tests start is measured too, workers included.
coverage: export COVERAGE_FILE := $(CURDIR)/build/coverage/data
coverage: install
	rm -rf build/coverage && mkdir -p build/coverage
	$(MAKE) test-all RUN="-m coverage run"
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

# The pure rules, and the wire formats against a simulator in the same process.
test-quick: install
	$(BIN)/python -m pytest --quiet --numprocesses 2 -m "not server" tests/unit tests/providers $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

run: install
	@if [ -n "$$SLUICEWAY_MODEL$$SLUICEWAY_CONFIG" ] || [ -e sluiceway.toml ]; then \
		$(BIN)/sluiceway run --example; \
	else \
		$(BIN)/sluiceway run --example --simulate; \
	fi

demo: install
	$(BIN)/python examples/demo.py

# The README's picture, from five minutes of the demo. It needs Chromium.
screenshot: install
	$(BIN)/python docs/screenshot.py

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

chaos: install
	$(BIN)/python -m benchmarks.chaos $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

# Real servers and clients, which it downloads into build/interop. CI does not run it.
interop: install
	$(BIN)/python -m pip install --quiet --requirement tests/interop/requirements-models.txt
	$(BIN)/python -m pytest --timeout 1800 --override-ini 'python_files=interop_*.py' tests/interop $(ARGS)
