import re

import pytest

import tokentint as tt
from tests.report.conftest import quietly_prepare
from tests.support import GPT2, SMOLLM2, made_up_rows, write_jsonl
from tokentint.errors import SettingError
from tokentint.report import searching

ROWS = made_up_rows(40)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    return quietly_prepare(write_jsonl(folder / "train.jsonl", ROWS), GPT2, folder / "store")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(searching, "_BLOCK_TOKENS", 500)


def shown(result):
    return [int(number) for number in re.findall(r"^Example (\d+)", result.stdout, re.MULTILINE)]


@pytest.mark.parametrize("pattern", ["雨 naïve", r"(?i)WHY\? \d+", "^moss", r"stone\.$", "the the"])
@pytest.mark.parametrize(("role", "column"), [("response", "output"), ("input", "input")])
def test_finds_what_a_search_of_the_records_finds(pattern, role, column, store, cli):
    expected = [number for number, row in enumerate(ROWS) if re.search(pattern, row[column])]
    result = cli("show", store.path, "--find", pattern, "--role", role, "--top", 99)
    assert shown(result) == expected
    assert f"{len(expected)} of 40 examples match" in result.stdout


def test_without_a_role_a_match_may_cross_roles(store, cli):
    expected = [n for n, row in enumerate(ROWS) if row["output"].startswith("the")]
    result = cli("show", store.path, "--find", r"Response:\nthe", "--top", 99)
    assert shown(result) == expected != []
    assert "«Response:\\nthe»" in result.stdout


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        (["--sort", "length"], len),
        (["--sort", "length", "--reverse"], lambda example: -len(example)),
        (["--sort", "trained"], lambda example: example.trained.sum()),
        (["--sort", "trained", "--train-on", "instruction"], lambda example: (example.colors == 1).sum()),
        (["--sort", "trained-share"], lambda example: example.trained.mean()),
        (["--sort", "role", "--role", "input"], lambda example: (example.colors == 2).sum()),
        (["--sort", "matches", "--find", "river"], lambda example: example.text.count("river")),
    ],
)
def test_sorting(flags, size, store, cli):
    expected = sorted(range(len(store)), key=lambda number: -size(store[number]))
    assert shown(cli("show", store.path, *flags, "--top", 5)) == expected[:5]


def test_both_views_of_a_pair_are_searched_apart(tmp_path, cli):
    pairs = [{"prompt": "Bird?", "chosen": "Wren.", "rejected": fish} for fish in ("Cod.", "Eel.")]
    quietly_prepare(pairs, SMOLLM2, tmp_path / "pairs")
    assert shown(cli("show", tmp_path / "pairs", "--find", r"^Eel\.$", "--role", "assistant")) == [1]
    assert shown(cli("show", tmp_path / "pairs", "--find", "(?s)Wren.*Eel")) == []


def test_headings_and_the_page_name_the_place(store, cli):
    assert "train.jsonl, line 8)" in cli("show", store.path, 7).stdout.replace("\n", "")
    assert "train.jsonl, line 1)" in cli("stats", store.path, "--html", "-").stdout
    assert tt.open(store.path)[7].place.endswith("line 8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--find", "("], "not a regular expression"),
        (["--role", "assistant"], "The roles are: template, instruction"),
        (["--sort", "role"], "Name it with --role"),
        (["--sort", "matches"], "Give it with --find"),
        (["--sort", "trained", "--train-on", "nobody", "--top", 0], 'no role "nobody"'),
    ],
)
def test_mistakes(flags, message, store, cli):
    with pytest.raises(SettingError, match=message):
        cli("show", store.path, *flags)
