"""A program written against a release keeps working: nothing that it could name is gone or has changed."""

import importlib
import json
from pathlib import Path

import pytest

from tests.compatibility import interface

RELEASE = Path(__file__).with_name("440f836")
MODULES = json.loads((RELEASE / "python.json").read_text()) | json.loads(
    (RELEASE / "litgpt.json").read_text()
)
COMMANDS = json.loads((RELEASE / "commands.json").read_text())

MADE_FOR_THE_USER = {"Example", "Export", "Mix", "PackingCheck", "Store", "Tokenizer"}
"""Functions give these, and no program calls their constructors."""


@pytest.mark.parametrize("module", MODULES)
def test_names_and_arguments_stay(module):
    if module.endswith("litgpt"):
        pytest.importorskip("litgpt", reason="litgpt has an environment of its own")
    released = MODULES[module]
    names = [name for name in released if "." not in name]
    if module == "tokentint":
        assert set(names) <= set(importlib.import_module(module).__all__)
    today = interface.describe_module(module, names)
    assert released.keys() <= today.keys()
    for name in released.keys() - MADE_FOR_THE_USER:
        then, now = released[name], today[name]
        by_position = [argument for argument in then if argument[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(by_position)] == by_position, name
        # A keyword may come to be taken by position too.
        keywords = [[each[0], "KEYWORD_ONLY", each[2]] for each in now if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert [argument for argument in then if argument not in now + keywords] == [], name
        required = [each for each in now if each[2] == "required" and not each[1].startswith("VAR_")]
        assert [argument for argument in required if argument not in then] == [], name


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_stay(command):
    released, today = COMMANDS[command], interface.describe_commands()[command]
    assert released.keys() <= today.keys()
    for flag, then in released.items():
        now = today[flag]
        assert set(then["choices"]) <= set(now["choices"]), flag
        assert bool(then["choices"]) == bool(now["choices"]), flag
        assert now | {"choices": None} == then | {"choices": None}, flag
    assert [flag for flag, now in today.items() if now["required"] and flag not in released] == []
