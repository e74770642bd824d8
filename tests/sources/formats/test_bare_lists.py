import json

import pytest

from tests.sources.reading import read

CHATS = [[{"role": "user", "content": f"Say {n}."}, {"role": "assistant", "content": f"{n}"}] for n in (1, 2)]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("".join(json.dumps(chat) + "\n" for chat in CHATS), 2),
        ("".join(json.dumps(chat, indent=2) + "\n" for chat in CHATS), 2),
        (json.dumps(CHATS), 2),
        (json.dumps(CHATS, indent=1), 2),
        (json.dumps({"data": CHATS}), 2),
        (json.dumps(CHATS[0]) + "\n", 1),
        (json.dumps(CHATS[0], indent=2), 1),
    ],
)
def test_a_list_of_messages_is_a_record(write, text, count, any_chunk_size):
    assert read(write("chats", text), ["messages"]).rows == [{"messages": chat} for chat in CHATS[:count]]


def test_so_is_one_from_python_but_no_other_list():
    assert read(CHATS, ["messages"]).rows == [{"messages": chat} for chat in CHATS]
    assert read([[], [1], [{"text": "a"}]], ["messages"]).reasons == ["not an object"] * 3


@pytest.mark.parametrize("row", [{"role": "chef", "content": "Stir."}, {"role": "user", "text": "Stir."}])
def test_records_with_a_column_called_role_stay_records(write, row):
    assert read(write("a.json", json.dumps([row, row])), list(row)).rows == [row, row]
