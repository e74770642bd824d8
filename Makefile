PYTHON ?= python3
BIN := .venv/bin
# Other releases of torch pull gigabytes of GPU libraries, which no test needs.
TORCH := torch==2.13.0
# The test libraries are compiled on first use, which is quicker than compiling all of them on install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: .venv/core
	$(BIN)/tokentint prepare examples/data/alpaca.jsonl --tokenizer openai-community/gpt2 --out out/demo
	$(BIN)/tokentint show out/demo

test: .venv/test
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile $(TORCH)
	$(BIN)/pip install --quiet --no-compile $(TORCH) --editable '.[test]'
	touch $@

-include adapters.mk
