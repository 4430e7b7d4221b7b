SUITS := import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11 python; do \
	$$name -c '$(SUITS)' 2>/dev/null && echo $$name && break; done)
CHECK_PYTHON = '$(PYTHON)' -c '$(SUITS)' 2>/dev/null || { \
	echo "This needs Python 3.11, 3.12 or 3.13. Install one, or name it: make PYTHON=/path/to/python" >&2; exit 2; }
TOX := .tox/runner/bin/tox
BIN := .venv/bin

.PHONY: install quickstart test

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(CHECK_PYTHON)
	@echo "Installing into .venv. That takes a few minutes, once."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/ltune fit --config configs/quickstart.yaml
	@echo "To have the ltune command in this shell, run: source $(BIN)/activate"

# tox makes its own environments, so it needs nothing else.
$(TOX):
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv .tox/runner
	.tox/runner/bin/pip install --quiet --constraint constraints.txt tox

test: $(TOX)
	$(TOX)
