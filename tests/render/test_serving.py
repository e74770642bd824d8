"""The saved tokenizer, used as a server uses it, gives the prompts of training."""

import pytest
from transformers import AutoTokenizer, GenerationConfig

import tokentint as tt
from tests.tokenize.support import both, each
from tests.tokenize.support import source as source_of

CASES = [
    ("alpaca", {"instruction": "Add {{ 1 }}.", "output": "Two"}, {"content": "Add {{ 1 }}."}),
    ("alpaca", {"instruction": "Add.", "input": "1, 1", "output": "2"}, {"content": "Add.", "input": "1, 1"}),
    ("flan", {"inputs": "Is it wet?", "targets": "yes"}, {"content": "Is it wet?"}),
    ("cnn-dailymail", {"article": "Rain\nfell.", "highlights": "Wet."}, {"content": "Rain\nfell."}),
]


@each("gpt2", "smollm2", *both("phi-3", "mistral"))
@pytest.mark.parametrize("changes", [{}, {"bos": True}])
def test_served_prompts_are_those_of_training(name, changes):
    tokenizer = tt.load_tokenizer(*source_of(name))
    for recipe, row, message in CASES:
        data = tt.prepare([row], tokenizer, recipe=recipe, changes=changes)
        served = AutoTokenizer.from_pretrained(data.tokenizer_path)
        ids = served.apply_chat_template([{"role": "user", **message}], add_generation_prompt=True)[
            "input_ids"
        ]
        assert ids == data[0].ids[~data[0].trained].tolist(), recipe
        stops = GenerationConfig.from_pretrained(data.tokenizer_path).eos_token_id
        assert data[0].ids[-1] in (stops if isinstance(stops, list) else [stops])
