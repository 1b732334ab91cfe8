PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXAMPLES := docs/examples

.PHONY: demo test lint

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# tsx loads the TypeScript that Node cannot, and tsc compiles the starters. Without Node, their
# tests are skipped.
TSX := $(if $(shell command -v npm),node_modules/typescript)

node_modules/typescript:
	npm install --prefix . --no-save --no-package-lock --no-audit --no-fund tsx@4 typescript@7

# The second run must end with status 1, a violation.
demo: $(VENV)/.installed
	$(BIN)/pytest $(EXAMPLES) --sema-store=$(EXAMPLES)/sqlite_journal.py:SqliteJournal
	$(BIN)/pytest $(EXAMPLES) --sema-store=$(EXAMPLES)/sqlite_journal_broken.py:BrokenJournal -q -x; \
		test $$? -eq 1

# Twice as many workers as CI has cores, since many tests wait for real time to pass.
test: $(VENV)/.installed $(TSX)
	$(BIN)/pytest -n 4 --dist worksteal

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
