# PINS is passed to pip, as in: make test PINS=torch==2.13.0
PYTHON := .venv/bin/python
OUT ?= out
BUDGET ?= standard
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test lint suite adopt publish headline experiments figures

demo: .venv/minimal
	$(PYTHON) -m tel_triton speed --out $(OUT)

test: .venv/installed
	$(PYTHON) -m pytest -q --numprocesses=auto --maxprocesses=8 --dist=worksteal

lint: .venv/installed
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

suite: .venv/installed
	$(PYTHON) kernels/suite.py $(OUT)
	$(PYTHON) kernels/report.py $(OUT)

adopt: .venv/installed
	$(PYTHON) kernels/adopt.py $(OUT)

publish: .venv/minimal
	$(PYTHON) kernels/publish.py $(OUT)

headline: .venv/installed
	$(PYTHON) -m experiments speed --fresh
	$(PYTHON) -m paper_figures speed

experiments: .venv/installed
	$(PYTHON) -m experiments --budget $(BUDGET)

figures: .venv/installed
	$(PYTHON) -m paper_figures
	$(PYTHON) kernels/publish.py

# The library alone. On Linux, PyTorch's GPU builds bring the Triton that they were released with.
.venv/minimal: pyproject.toml
	python3 -m venv .venv
	$(PYTHON) -m pip install --editable . $(PINS)
	touch $@

# The development extras too. They include the library, so a later demo has nothing to install.
.venv/installed: pyproject.toml
	python3 -m venv .venv
	$(PYTHON) -m pip install --editable ".[dev]" $(PINS)
	touch .venv/minimal $@
