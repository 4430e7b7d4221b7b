PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@echo "Installing into .venv. That takes a few minutes, once."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/ltune fit --config configs/quickstart.yaml
	@echo "To have the ltune command in this shell, run: source $(BIN)/activate"

test: install
	$(BIN)/tox
