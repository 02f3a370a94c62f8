PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as torch==2.11.0, and what to pass to pytest.
PINS ?=
TESTS ?= tests

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(VENV)/bin/torchweld train bert

test: $(VENV)/.installed
	$(VENV)/bin/pytest -q -n auto --maxprocesses 8 $(TESTS)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q uv
	$(VENV)/bin/uv pip install -q --python $(VENV) -e '.[test,lint]' $(PINS)
	touch $@
