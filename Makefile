# Every path is relative, so that the checkout's own path may contain spaces.
PYTHON ?= python3
VENV_PYTHON := .venv/bin/python
INSTALLED := .venv/.installed

.PHONY: setup demo test test-slow lint

setup: $(INSTALLED)

demo: $(INSTALLED)
	$(VENV_PYTHON) examples/demo.py $(ARGS)

test: $(INSTALLED)
	$(VENV_PYTHON) -m pytest -n 2 -m 'not slow' $(ARGS)

test-slow: $(INSTALLED)
	$(VENV_PYTHON) -m pytest -n 2 -m slow $(ARGS)

lint: $(INSTALLED)
	$(VENV_PYTHON) -m ruff check .
	$(VENV_PYTHON) -m ruff format --check .
	$(VENV_PYTHON) -m mypy

$(INSTALLED): requirements-dev.txt requirements-formats.txt pyproject.toml examples/triton_device/pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: pass PYTHON=python3.11 to make.")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(VENV_PYTHON) -m pip install --requirement requirements-dev.txt
	$(VENV_PYTHON) -m pip install --no-deps --no-build-isolation --editable . --editable examples/triton_device
# Only the tests see torchao. Where transformers can, it imports it, which is slow and prints warnings.
	$(VENV_PYTHON) -m pip install --no-deps --upgrade --target .venv/test-only torchao==0.17.0
# These write the quantized checkpoints of the tests. transformers and peft must not find them.
	$(VENV_PYTHON) -m pip install --no-deps --upgrade --target .venv/formats --requirement requirements-formats.txt
	touch $@
