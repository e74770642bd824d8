# litgpt pins an older huggingface_hub than the other tests use, so it gets an environment of its own.
# megatron-core shares it.
.PHONY: test-litgpt

test: test-litgpt

test-litgpt: .venv-litgpt/ready
	.venv-litgpt/bin/pytest tests/adapters/test_litgpt.py tests/adapters/test_megatron.py

.venv-litgpt/ready: pyproject.toml adapters.mk
	$(PYTHON) -m venv .venv-litgpt
	.venv-litgpt/bin/pip install --quiet --no-compile $(TORCH)
	.venv-litgpt/bin/pip install --quiet --no-compile $(TORCH) \
		litgpt==0.5.13 megatron-core==0.16.1 pytest hypothesis --editable .
	touch $@
