# PINS is passed to pip, as in: make test PINS=torch==2.13.0
PYTHON := .venv/bin/python
OUT ?= out
BUDGET ?= standard
# RESULTS=experiments/results tells headline and experiments to replace the committed results.
RESULTS := $(OUT)/$(BUDGET)
$(if $(OUT),,$(error OUT must name a folder))
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test lint suite adopt publish headline experiments figures help

## demo         writes speed.csv and its figures to OUT (default: out)
demo: .venv/minimal
	$(PYTHON) -m tel_triton speed --out "$(OUT)"

## test         writes only caches
test: .venv/installed
	$(PYTHON) -m pytest -q --numprocesses=auto --maxprocesses=8 --dist=worksteal

## lint         writes only caches
lint: .venv/installed
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

## suite        adds to OUT/suite.csv, and writes report.md and its plots there
suite: .venv/installed
	$(PYTHON) kernels/suite.py "$(OUT)"
	$(PYTHON) kernels/report.py "$(OUT)"

## adopt        REPLACES this GPU's entry in tel_triton/kernels/tuned.json, from the run in OUT
adopt: .venv/installed
	$(PYTHON) kernels/adopt.py "$(OUT)"

## publish      REPLACES the GPU's kernels/results, and its tables in the README and docs, from OUT
publish: .venv/minimal
	$(PYTHON) kernels/publish.py "$(OUT)"

## headline     writes speed.csv, its figures and its table to RESULTS (default: OUT/BUDGET)
headline: .venv/installed
	$(PYTHON) -m experiments speed --fresh --budget $(BUDGET) --out "$(RESULTS)"
	$(PYTHON) -m paper_figures speed --results "$(RESULTS)"

## experiments  writes every experiment's results to RESULTS (default: OUT/BUDGET)
experiments: .venv/installed
	$(PYTHON) -m experiments --budget $(BUDGET) --out "$(RESULTS)"

## figures      REPLACES the committed figures and tables, the docs' too, from the committed results
figures: .venv/installed
	$(PYTHON) -m paper_figures --results experiments/results --out paper_figures
	$(PYTHON) kernels/publish.py

help:
	@sed -n 's/^## //p' Makefile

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
