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

# pip finds torch's CPU build where one is configured. uv installs the rest in a fraction of pip's time.
.venv/test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile $(TORCH) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(TORCH) --editable '.[test]'
	touch $@

-include adapters.mk
