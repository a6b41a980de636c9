PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint pythons bench

demo: .venv/installed
	$(BIN)/python demo/run.py

test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Every supported CPython, from conda-forge.
pythons:
	scripts/install-pythons.sh

bench: .venv/installed-dev
	benchmarks/install-peers.sh
	$(BIN)/python benchmarks/cost.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ .venv/installed
