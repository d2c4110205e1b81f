PYTHON ?= python3
BIN := .venv/bin

.PHONY: run run-cluster test check lint soak bench constraints

run: .venv/.run
	$(BIN)/toprank serve $(ARGS)

run-cluster: .venv/.dev
	$(BIN)/python -m stack

# Tests start hundreds of processes. Where Python is told to write no bytecode, each would compile it all.
test: lint
	$(BIN)/python -m compileall -q src stack bench
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

# Without services no test needs a worker to itself, so the workers can balance their load.
check: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal --no-services -m 'not starts_services' -r fE $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# ARGS="--seed 7" repeats a run's faults; see docs/guarantees.md.
soak: .venv/.dev
	$(BIN)/python -m tests.faults.soak $(ARGS)

bench: .venv/.dev
	$(BIN)/python -m bench $(ARGS)

# Pins whatever is installed in .venv now. No NumPy has wheels for both Python 3.11 and 3.15.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/^numpy==.*/&; python_version < "3.15"/' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
