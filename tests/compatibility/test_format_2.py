"""A store as format 2 wrote it. It must open in every release: never write it again."""

import json
from pathlib import Path

import tokentint as tt
from tests.compatibility import cases
from tests.support import run_command

STORE = Path(__file__).with_name("store_of_format_2")


def test_it_is_whole():
    assert json.loads((STORE / "manifest.json").read_text())["format"] == 2
    assert "is whole: 2 shards" in run_command("verify", STORE).stdout


def test_its_examples_are_those_of_format_1():
    released = json.loads((STORE.with_name("440f836") / "examples.json").read_text())["chat"]
    assert cases.examples_of(tt.open(STORE)) == released


def test_its_places_and_notes():
    data = tt.open(STORE)
    assert [example.place for example in data] == [f"chat.jsonl, line {line}" for line in range(1, 17)]
    assert [(each.place, each.reason) for each in data.skipped()] == [("chat.jsonl, line 17", "duplicate")]
    ((note, records),) = data.notes().items()
    assert (note.startswith("labelled false"), records) == (True, [14])
