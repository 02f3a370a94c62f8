PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as torch==2.11.0, and what to pass to pytest.
PINS ?=
TESTS ?= tests
# Which tests to run, by their markers.
MARKS ?= not full

.PHONY: demo venv test test-full test-gpu test-apex lint docs

demo: $(VENV)/.installed
	$(VENV)/bin/torchweld train bert

venv: $(VENV)/.installed

test-full: MARKS =
test-gpu: MARKS = not host
test test-full test-gpu: $(VENV)/.installed
	$(VENV)/bin/pytest -q -n auto --maxprocesses 16 -m "$(MARKS)" $(TESTS)

# An importable apex changes what other libraries do, so it and the programs that use it go in a folder of their own.
test-apex: $(VENV)/.installed
	$(VENV)/bin/uv pip install -q --python $(VENV) --target $(VENV)/apex --no-deps --no-build-isolation \
		--reinstall-package apex ./apex-compat -r apex-compat/tests/requirements.txt
	PYTHONPATH=$(abspath $(VENV))/apex $(VENV)/bin/pytest -q -m "$(MARKS)" apex-compat/tests

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The reference lays out its signatures with the ruff that it finds on PATH.
docs: $(VENV)/.installed
	PATH="$(abspath $(VENV))/bin:$$PATH" mkdocs build

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q uv
	$(VENV)/bin/uv pip install -q --python $(VENV) -e '.[test,lint,docs]' $(PINS)
	touch $@
