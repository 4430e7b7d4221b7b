PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/ltune fit --config configs/quickstart.yaml

test: install
	$(BIN)/tox
