PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

# The engine, speculation, chat formats and the main routes, on tiny models. No Triton, browser or second process.
QUICK := tests/test_*.py $(addprefix tests/lookup/,chat engine kv_cache offline spec_decode text) \
	$(addprefix tests/server/test_,access.py anthropic.py chat.py completions.py fields.py responses.py tools.py) \
	$(addprefix --ignore=tests/lookup/engine/test_,generation_config.py real_model.py)

.PHONY: serve quick test lint dashboards screenshot

serve: .venv/.serve
	@exec $(BIN)/lookup serve $(ARGS)

quick: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quiet $(QUICK) $(ARGS)

# Files run in order. By default those with the fewest tests go last, and the slowest test would then run alone.
test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

dashboards: .venv/.dev
	$(BIN)/python -m deploy.grafana.generate

screenshot: .venv/.dev
	$(BIN)/python -m tests.deploy.screenshot $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit("Python 3.11 to 3.14 is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	$(BIN)/python -m pip install --constraint constraints.txt --no-deps trl  # only its chat templates are read
	@touch $@ .venv/.serve
