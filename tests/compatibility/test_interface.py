"""A program written against a release keeps working: nothing that it could name is gone or has changed."""

import importlib
import json
from pathlib import Path

import pytest

from tests.compatibility import interface


def recorded(*files):
    """What each release offered, by the release and the module or command."""
    paths = sorted(path for file in files for path in Path(__file__).parent.glob(f"*/{file}"))
    return [
        pytest.param(name, offered, id=f"{path.parent.name}-{name}")
        for path in paths
        for name, offered in json.loads(path.read_text()).items()
    ]


MADE_FOR_THE_USER = {"Example", "Export", "Mix", "PackingCheck", "Store", "Tokenizer"}
"""Functions give these, and no program calls their constructors."""


@pytest.mark.parametrize(("module", "released"), recorded("python.json", "litgpt.json"))
def test_names_and_arguments_stay(module, released):
    if module.endswith("litgpt"):
        pytest.importorskip("litgpt", reason="litgpt has an environment of its own")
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


@pytest.mark.parametrize(("command", "released"), recorded("commands.json"))
def test_flags_stay(command, released):
    today = interface.describe_commands()[command]
    assert released.keys() <= today.keys()
    for flag, then in released.items():
        now = today[flag]
        assert set(then["choices"]) <= set(now["choices"]), flag
        assert bool(then["choices"]) == bool(now["choices"]), flag
        assert now | {"choices": None} == then | {"choices": None}, flag
    assert [flag for flag, now in today.items() if now["required"] and flag not in released] == []
