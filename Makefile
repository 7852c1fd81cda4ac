PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install test lint run bench chaos soak

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# The tests mostly wait for real processes, so more of them run at once than there are cores.
test: install
	$(BIN)/python $(RUN) -m pytest --numprocesses 3 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

run: install
	@if [ -n "$$SLUICEWAY_MODEL$$SLUICEWAY_CONFIG" ] || [ -e sluiceway.toml ]; then \
		$(BIN)/sluiceway run examples/requests.jsonl; \
	else \
		$(BIN)/sluiceway run examples/requests.jsonl --simulate; \
	fi

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

chaos: install
	$(BIN)/python -m benchmarks.chaos $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)
