"""What `prepare` says about the recipe that it uses, and the tokens that a recipe adds."""

import json
import warnings

import pytest

import tokentint as tt
from tests.render.chat.helpers import CHATML
from tests.support import SMOLLM2, run_command, write_jsonl

ALPACA = {"instruction": "Name a bird.", "output": "Wren."}
GLUED = {"prompt": "Name a bird.", "completion": "Wren."}
FLAN = {"inputs": "Name a bird.", "targets": "Wren."}
NEWS = {"article": "A wren was seen.", "highlights": "Wren."}


@pytest.fixture(scope="module")
def smollm2():
    return tt.load_tokenizer(SMOLLM2)


def prepare(row, tokenizer, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        store = tt.prepare([row], tokenizer, workers=1, **settings)
    assert [str(each.message) for each in caught] == list(store.warnings)
    return store


@pytest.mark.parametrize(
    ("row", "recipe"), [(ALPACA, "alpaca"), (GLUED, "completion"), (FLAN, "flan"), (NEWS, "cnn-dailymail")]
)
def test_an_unused_chat_template_is_mentioned_unless_the_recipe_was_named(smollm2, row, recipe):
    chosen, named = prepare(row, smollm2), prepare(row, smollm2, recipe=recipe)
    (warning,) = chosen.warnings
    assert 'recipe="chat"' in warning
    assert not named.warnings
    assert chosen[0].ids.tolist() == named[0].ids.tolist()

    fields = {"prompt": "article", "completion": "highlights"} if '{"prompt": "article"' in warning else None
    example = prepare(row, smollm2, recipe="chat", fields=fields)[0]
    assert smollm2.decode(example.ids[example.trained]) == "Wren.<|im_end|>"


def test_prompts_for_inference_get_the_warning_too(smollm2):
    assert 'recipe="chat"' in prepare(ALPACA, smollm2, prompt_only=True).warnings[0]


def test_no_warning_where_no_template_is_passed_over(smollm2, gpt2, tmp_path):
    assert not prepare(ALPACA, gpt2).warnings
    assert not prepare({"text": "Wrens sing."}, smollm2).warnings
    rendered = {
        "prompt": "<|im_start|>user\nA bird?<|im_end|>\n<|im_start|>assistant\n",
        "completion": "Wren.",
    }
    assert "recipe=" not in "".join(prepare(rendered, smollm2, allow_special=True).warnings)

    prepare(ALPACA, smollm2, out=tmp_path / "store")
    assert not prepare(ALPACA, tmp_path / "store/tokenizer").warnings
    assert 'recipe="chat"' in prepare(GLUED, tmp_path / "store/tokenizer").warnings[0]


def test_a_chat_template_replaces_the_named_recipe_with_a_warning(smollm2):
    store = prepare(ALPACA, smollm2, recipe="alpaca", chat_template=CHATML)
    assert store.summary["recipe"] == "chat"
    assert "the chat recipe is used in place of the alpaca recipe" in store.warnings[0]
    assert not prepare(ALPACA, smollm2, recipe="chat", chat_template=CHATML).warnings


@pytest.mark.parametrize("name", ["bos", "eos", "pad"])
def test_a_flag_may_name_a_token_that_the_recipe_adds(gpt2_folder, tmp_path, name):
    source = write_jsonl(tmp_path / "news.jsonl", [NEWS])
    done = run_command("prepare", source, "--tokenizer", gpt2_folder, f"--{name}-token", "[START]", "--json")
    assert done.returncode == 0, done.stderr
    store = tt.prepare(source, gpt2_folder, **{f"{name}_token": "[START]"})
    assert store.summary == json.loads(done.stdout) | {"reused": True}
    assert getattr(tt.load_tokenizer(f"{store.summary['path']}/tokenizer"), f"{name}_id") == 50258


@pytest.mark.parametrize(
    ("row", "recipe"),
    [
        (ALPACA | {"input": '[{"role": "user", "content": "Yo"}]'}, "alpaca"),
        (ALPACA | {"tools": "binoculars", "rejected": False, "history": []}, "alpaca"),
        (GLUED | {"request": "{oops", "contents": ["birds"]}, "completion"),
        ({"text": "Wrens sing.", "role": "moderator", "replies": 3}, "text"),
        ({"text": "Wrens sing.", "question": "Who sings?", "answer": "Wrens."}, "text"),
        (ALPACA | {"system": "Be brief."}, "chat"),
        (ALPACA | {"rejected_response": "Cod."}, "preference"),
        ({"input_ids": [5, 6], "labels": [-100, 6], "text": "ab"}, "tokens"),
    ],
)
def test_only_columns_that_change_the_meaning_change_the_recipe(smollm2, row, recipe):
    assert prepare(row, smollm2).summary["recipe"] == recipe


def test_transcripts_are_trained_as_text_with_a_warning(smollm2):
    row = {"text": "### Human: Name a bird.### Assistant: Wren."}
    assert 'pass recipe="chat". ' in prepare(row, smollm2).warnings[0]
    example = prepare(row, smollm2, recipe="chat")[0]
    assert smollm2.decode(example.ids[example.trained]) == "Wren.<|im_end|>"
