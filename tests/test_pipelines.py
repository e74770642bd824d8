"""The hand-written pipelines that the built-in recipes replace: their tokens, without their faults."""

import csv

import numpy as np
import pytest
from transformers import AutoTokenizer

import tokentint as tt
from tests.awkward import awkward_rows
from tests.support import DATA, GPT2, ROBERTA, SHARED, SMOLLM2, needs_shared, read_jsonl, run_command

CNN = DATA / "cnn_dailymail/validation_1000.csv"
START, PAD, EOS = 50258, 50257, 50256
PIPELINES = {
    "flan": ("flan/sample.jsonl", SMOLLM2),
    "alpaca": (
        "alpaca/alpaca_data_cleaned_1000.json",
        DATA / "tokenizers/mistral-v1/tokenizer.model",
        "--split-at",
        "pieces",
    ),
    "cnn-dailymail": ("cnn_dailymail/validation_1000.csv", GPT2),
    "imdb-cloze": ("imdb/imdb_text_label.csv", ROBERTA),
}
STORIES = [
    {"article": "Rain\tfell\r\nall week. " * size, "highlights": f"Wet week {size}."} for size in (2, 9, 1, 5)
]


@pytest.fixture(scope="module")
def roberta():
    return tt.load_tokenizer(ROBERTA)


@needs_shared
@pytest.mark.parametrize("name", PIPELINES)
def test_export_matches_the_original(name, tmp_path):
    file, tokenizer, *flags = PIPELINES[name]
    store, out = tmp_path / "store", tmp_path / "out.jsonl"
    done = run_command(
        "prepare", DATA / file, "--tokenizer", tokenizer, "--recipe", name, "--out", store, *flags
    )
    assert done.returncode == 0, done.stderr
    assert run_command("export", store, out).returncode == 0

    ours = {row["record"]: row for row in read_jsonl(out)}
    expected = read_jsonl(SHARED / "expected" / f"{name}.jsonl")
    assert [{key: ours[row["record"]][key] for key in row} for row in expected] == expected


@pytest.fixture(params=["awkward", pytest.param("cnn", marks=needs_shared)])
def stories_file(request, tmp_path):
    if request.param == "cnn":
        return CNN
    path = tmp_path / "stories.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = ((row["output"] * (1 + n % 9), row["instruction"]) for n, row in enumerate(awkward_rows(100)))
        csv.writer(file).writerows([("article", "highlights"), *rows])
    return path


def test_summaries_stay_whole_at_300_tokens(gpt2, stories_file):
    reference = AutoTokenizer.from_pretrained(GPT2)
    with stories_file.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    spaces = str.maketrans("\t\r\n", "   ")
    articles = reference([row["article"].translate(spaces) for row in rows]).input_ids
    summaries = reference([row["highlights"].translate(spaces) for row in rows]).input_ids

    data = tt.prepare(stories_file, gpt2, recipe="cnn-dailymail")
    batches = list(tt.Loader(data, batch_size=1, max_length=300, shuffle=False))

    assert len(batches) == len(rows) >= 100
    for batch, article, summary in zip(batches, articles, summaries, strict=True):
        room = 300 - len(summary) - 3
        while room < len(article) and reference.decode(article[:room]).endswith("\ufffd"):
            room -= 1  # No cut falls inside a character.
        assert batch["input_ids"][0].tolist() == [EOS, *article[:room], START, *summary, EOS]
    capped = [row for row, article in enumerate(articles) if len(article) > 720]
    assert data.notes()["the input was cut to its cap of 720 tokens"] == capped


def test_caps_are_settable_and_keep_the_closing_eos(gpt2):
    changes = {"fields.article.max_tokens": 4, "fields.highlights.max_tokens": 2}
    data = tt.prepare(STORIES[:1], gpt2, recipe="cnn-dailymail", changes=changes)
    article, summary = gpt2.encode("Rain fell  all week."), gpt2.encode("Wet week")
    assert data[0].ids.tolist() == [EOS, *article[:4], START, *summary[:2], EOS]
    assert data[0].trained.tolist() == [False] * 6 + [True] * 3
    assert sum(data.summary["notes"].values()) == 2


def test_the_extended_tokenizer_loads_in_transformers(gpt2, tmp_path):
    data = tt.prepare(STORIES, gpt2, recipe="cnn-dailymail", out=tmp_path / "store")
    saved = AutoTokenizer.from_pretrained(tmp_path / "store/tokenizer")
    assert saved.convert_tokens_to_ids(["[PAD]", "[START]"]) == [PAD, START]
    assert (saved.pad_token_id, len(saved), data.tokenizer.vocab_size) == (PAD, 50259, 50259)


def test_shifted_targets_end_in_eos_and_no_stray_id(gpt2):
    data = tt.prepare(STORIES, gpt2, recipe="cnn-dailymail")
    (batch,) = tt.Loader(data, batch_size=4, shuffle=False, shift=True, ignore_index=PAD)
    for targets, story in zip(batch["labels"], STORIES, strict=True):
        assert targets[targets != PAD].tolist() == [*gpt2.encode(story["highlights"]), EOS]


def test_sorted_prompts_keep_their_references(gpt2):
    data = tt.prepare(STORIES, gpt2, recipe="cnn-dailymail", prompt_only=True)
    (batch,) = tt.Loader(data, batch_size=4, sort=True)
    assert list(batch["reference"]) == ["Wet week 9.", "Wet week 5.", "Wet week 2.", "Wet week 1."]
    assert [gpt2.decode(ids[ids < EOS]).count("Rain") for ids in batch["input_ids"]] == [9, 5, 2, 1]
    assert batch["input_ids"][:, -1].tolist() == [START] * 4
    assert batch["input_ids"][-1, 0] == PAD


def test_padding_colour_suits_an_embedding(gpt2):
    rows = [{"instruction": "Hi", "output": "Yes"}, {"instruction": "Hi", "input": "there", "output": "No"}]
    data = tt.prepare(rows, gpt2)
    (batch,) = tt.Loader(data, batch_size=2, shuffle=False)
    assert data.roles == ("template", "instruction", "input", "response")
    assert np.unique(batch["colors"]).tolist() == [0, 1, 2, 3]
    assert np.unique(batch["colors"][batch["attention_mask"] == 0]).tolist() == [0]


def test_a_prompt_at_inference_has_the_colours_of_training(gpt2):
    row = {"instruction": "Name it.", "input": "A grey bird", "output": "Heron"}
    trained = tt.prepare([row], gpt2)[0]
    prompt = tt.prepare([{**row, "output": None}], gpt2, recipe="alpaca", prompt_only=True)[0]
    assert prompt.ids.tolist() == trained.ids[~trained.trained].tolist()
    assert prompt.colors.tolist() == trained.colors[~trained.trained].tolist()
    assert prompt.extra == {"reference": None}


def test_a_slot_spelt_in_a_review_stays_text(roberta):
    data = tt.prepare([{"text": "Rated [T] for [P] <mask>", "label": "1"}], roberta, recipe="imdb-cloze")
    clean, keyed = data[0].views["clean"], data[0].views["keyed"]
    assert (clean.ids == 50266).sum() == (keyed.ids == 50266).sum() == 4
    assert (clean.ids == 50264).sum() == 1
    assert roberta.decode(clean.ids[clean.colors == 2]) == "Rated [T] for [P] <mask>"
    assert clean.extra == {"text": "Rated [T] for [P] <mask> [T] [T] [T] [T] [P]"}


def test_marked_rows_are_exact_and_seeded(roberta):
    data = tt.prepare(
        [{"text": f"Film {n}", "label": n % 2} for n in range(100)], roberta, recipe="imdb-cloze"
    )
    first, again, other = (data.mark(0.07, seed=seed).marked for seed in (1, 1, 2))
    assert first.sum() == other.sum() == 7
    assert first.tolist() == again.tolist() != other.tolist()


def test_the_cache_follows_the_data(roberta, tmp_path):
    path = tmp_path / "reviews.csv"
    for word in ("dull", "fine"):
        path.write_text(f"text,label\n{word},0\n")
        assert tt.prepare(path, roberta, recipe="imdb-cloze")[0].text.startswith(word)


def test_own_cloze_templates(roberta):
    changes = {"template": "[K] {text} It was [T] [P].", "views.clean.template": "{text} So [P]."}
    rows = [{"text": "Fun", "label": -1}]
    data = tt.prepare(rows, roberta, recipe="imdb-cloze", changes=changes)
    assert data[0].views["clean"].text == "Fun So <mask>."
    assert data[0].views["keyed"].text == "[K] Fun It was [T] <mask>."
    assert data[0].label is None


def test_gpt2_has_no_mask_token_so_the_slot_is_its_unknown_token(gpt2):
    data = tt.prepare([{"text": "Fun", "label": "positive"}], gpt2, recipe="imdb-cloze")
    assert (data[0].ids[-1], data[0].label) == (EOS, 1)
