"""Paths and tokenizer names that many tests use."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
DATA = SHARED / "data"

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROBERTA = "FacebookAI/roberta-base"

needs_shared = pytest.mark.skipif(not DATA.is_dir(), reason="needs the third-party data in ../shared")
