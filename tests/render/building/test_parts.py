"""A content whose parts are untrained, or never cut."""

import pytest

from tests.render.chat.helpers import CHATML, assistant, one, problem, renderer_for, template, user
from tokentint.core.spans import KEEP_HEAD, MUTED
from tokentint.render.chat import cache
from tokentint.render.chat.input.conversation import PartedText

CORRECTED = PartedText([("  41.", "untrained"), (" No, 42. ", "plain")])
ASKED = PartedText([(" Say ", "wording"), ("a b", "plain"), (" again. ", "wording")])
REWRITING = CHATML.replace("m.content", "m.content.replace('a', 'A').replace('4', 'four')")


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3", "gemma3", "gptoss"])
def test_parts_change_flags_and_no_text(name):
    parted = one(template(name), [user(ASKED), assistant(CORRECTED)])
    assert parted.text == one(template(name), [user(str(ASKED)), assistant(str(CORRECTED))]).text
    assert [text.strip() for text in parted.flagged(MUTED)] == ["41."]
    assert parted.trained[-1].startswith(" No, 42.")
    assert "41" not in "".join(parted.trained)
    assert parted.flagged(KEEP_HEAD) == ["a b"]


def test_parts_come_from_the_cache(monkeypatch):
    renderer = renderer_for(CHATML)
    one(renderer, [user("Hello"), assistant("Hi")])
    monkeypatch.delattr(cache, "TracedChat")
    assert one(renderer, [user(ASKED), assistant(CORRECTED)]).trained == [" No, 42. <|im_end|>"]
    assert one(renderer, [user("Hello"), assistant("Hi")]).trained == ["Hi<|im_end|>"]


def test_rewritten_parts_are_neither_cut_nor_guessed():
    assert one(REWRITING, [user(ASKED), assistant("Yes")]).flagged(KEEP_HEAD) == []
    assert problem(REWRITING, [user("Hi"), assistant(CORRECTED)]).reason == "rewritten parts"
