PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all bench

demo: $(VENV)/installed-train
	$(BIN)/stoker train digits

test: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not slow"

test-all: test
	$(BIN)/pytest -m slow

# make bench ARGS="--photos FOLDER --cifar FOLDER"
bench: $(VENV)/installed-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

$(VENV)/installed-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[$*]"
	$(BIN)/python -m compileall -q src
	touch $@
