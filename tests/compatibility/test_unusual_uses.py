"""What worked in the first release by the ordinary rules of Python, though no page promised it."""

import os
import pickle
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import tokentint as tt
from tokentint.errors import DataError, SettingError
from tokentint.wording import as_flags, option

TOKENIZER = Path(__file__).parent / "440f836" / "tokenizer"
CHATS = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]}]


@pytest.fixture
def store(tmp_path):
    return tt.prepare(CHATS, TOKENIZER, out=tmp_path / "store")


def test_an_errors_args_are_its_message(store):
    with pytest.raises(SettingError) as caught:
        tt.Loader(store, pack=True)
    assert caught.value.args == ("pack needs the width of a row. Pass max_length too.",)


@pytest.mark.parametrize("args", [(), (None,), ("a", "b"), (KeyError("x"),)])
def test_an_error_takes_any_arguments(args):
    assert (DataError(*args).args, str(DataError(*args))) == (args, str(Exception(*args)))


def test_an_error_from_a_worker_names_the_flag_in_the_command():
    sent = pickle.dumps(DataError(f"Pass {option('limit', 3)}.", code="bad_row").within("a.csv: "))
    with as_flags({"limit": "--limit"}):
        error = pickle.loads(sent)
        assert (str(error), error.code) == ("a.csv: Pass --limit 3.", "bad_row")
    error.args = ("Reworded by the caller.",)
    assert str(error) == "Reworded by the caller."


def test_an_error_can_be_pickled_whatever_the_wrong_value(store):
    with pytest.raises(SettingError) as caught:
        tt.Loader(store, batch_size=lambda: 1)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.fields["setting"]) == (str(caught.value), "batch_size")


def test_an_example_can_be_pickled(store):
    assert pickle.loads(pickle.dumps(store[0])).text == store[0].text


def test_type_hints_name_the_keywords():
    assert typing.get_type_hints(tt.prepare)["limit"] == int | None
    assert typing.get_type_hints(tt.prepare)["return"] is tt.Store
    assert typing.get_type_hints(tt.Loader.__init__)["batch_size"] is int


def test_an_empty_date_or_side_is_the_default(store, tmp_path):
    assert tt.prepare(CHATS, TOKENIZER, date="", out=tmp_path / "other").key == store.key
    assert tt.Loader(store, padding_side="").collate.padding_side == "right"


def test_settings_of_the_scripts_own_classes_reach_the_workers(tmp_path):
    script = f"""
import enum, tokentint
class OnError(str, enum.Enum):
    SKIP = "skip"
class Folder:
    def __fspath__(self):
        return "store"
settings = dict(on_error=OnError.SKIP, out=Folder(), workers=2)
print(len(tokentint.prepare({CHATS!r}, {str(TOKENIZER)!r}, **settings)))
"""
    paths = {"PYTHONPATH": str(Path(tt.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | paths, capture_output=True, text=True
    )
    assert done.stdout == "1\n", done.stderr


def test_special_tokens_for_no_rank_file_point_to_the_flag_that_adds_tokens():
    flags = {"special_tokens": "--special-token", "added_tokens": "--add-token"}
    with as_flags(flags), pytest.raises(tt.TokentintError, match=r"Leave out --special-token\..*--add-token"):
        tt.load_tokenizer(TOKENIZER, special_tokens=["<x>"])
