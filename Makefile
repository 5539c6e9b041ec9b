PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test test-lengthy test-slow test-gpu drill lint bench install compiled

run: .venv/installed
	$(BIN)/trainkit run configs/char_lm.yaml
	@printf '\nThose commands need the environment: source .venv/bin/activate\n'

test: compiled
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'not slow and not lengthy'

test-lengthy: compiled
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m lengthy

test-slow: compiled
	$(INSTALL) --editable '.[oracles]'
	$(BIN)/python -m pytest -m slow
	TRAINKIT_BROWSER=firefox $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'page and not slow'

test-gpu: compiled
	@$(BIN)/python -c 'import trainkit; trainkit.pick_device("$(DEVICE)")'
	TRAINKIT_TEST_DEVICE=$(DEVICE) HF_HUB_OFFLINE=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal \
		tests/drill/test_every_task.py tests/launch/test_accelerators.py

drill: compiled
	$(INSTALL) --editable '.[drill]'
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --hypothesis-profile drill tests/drill tests/test_fuzz.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python experiments/benchmarks/run.py $(ARGS)

install: .venv/installed

# Tests start hundreds of processes. Where Python may write no bytecode, each would compile the package again.
compiled: .venv/installed-dev
	@$(BIN)/python -m compileall -q trainkit

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("trainkit needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing trainkit and torch into .venv. The first time, this takes a minute or two."
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/installed
