# Every target first builds .venv, with the versions pinned in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-lowest test-gpu lint pins

train: .venv/installed
	$(BIN)/python -m rl_lightning fit

test: .venv/installed .venv-lowest/installed
	$(MAKE) --jobs 2 lint test-lowest
	$(BIN)/pytest --numprocesses 2

# Old libraries use what their newer dependencies deprecate.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest --numprocesses 2 -m lowest -W ignore::DeprecationWarning

test-gpu: .venv/installed
	$(BIN)/pytest -m gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev,all]"
	touch $@

.venv-lowest/installed: pyproject.toml tests/lowest_versions.py
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) tests/lowest_versions.py > .venv-lowest/pins.txt
	.venv-lowest/bin/python -m pip install --constraint .venv-lowest/pins.txt --editable ".[all]" \
		hypothesis pytest pytest-xdist
	touch $@

# Writes what .venv now holds into constraints.txt.
pins:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
