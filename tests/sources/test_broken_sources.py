"""Where every row is broken, the error says what is wrong with one, and does not blame the columns."""

import pytest

import tokentint as tt
from tokentint.errors import TokentintError


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"text": "a\ud800"}, '"text" holds half of a surrogate pair'),
        ({"instruction": "q", "output": range}, '"output" holds a type object'),
        ({}, ".* The record has no fields"),
        (5, "the record is a number"),
    ],
)
def test_a_list_whose_only_row_is_broken(gpt2, row, said):
    with pytest.raises(TokentintError, match=f"index 0: {said}"):
        tt.prepare([row], gpt2)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl", '{"text": "\\ud800"}\n', 'line 1: "text" holds half of a surrogate pair'),
        ("a.json", '[{"text": "a', "line 1, item 1: the JSON stops"),
        ("a.csv", b"text,n\n\xff\x81,1\n", 'line 2: "text" holds the byte 0xFF'),
        ("a.csv", "prompt,completion\nq\n", 'rows all end before the header\'s "completion"'),
    ],
)
def test_a_file_whose_only_row_is_broken(gpt2, write, name, content, said):
    with pytest.raises(TokentintError, match=said):
        tt.prepare(write(name, content), gpt2)
