"""`without` must not remove records that only look like the other store's."""

import pytest

import tokentint as tt

QUOTING = (
    '{% for m in messages %}{{ m.role }}: "{{ m.content }}"<|endoftext|>{% endfor %}'
    '{% if add_generation_prompt %}assistant: "{% endif %}'
)

pytestmark = pytest.mark.filterwarnings("ignore::tokentint.preparation.PreparationWarning")


def chat(answer, system=None):
    messages = [{"role": "user", "content": "Is it so?"}, {"role": "assistant", "content": answer}]
    return {"messages": [{"role": "system", "content": system}, *messages] if system else messages}


def records(store):
    return [example.record for example in store]


@pytest.mark.parametrize("prompt_only", [False, True])
def test_a_records_own_system_message_tells_it_from_another(gpt2, prompt_only):
    rows = [chat("Yes", system=f"Passage number {number}.") for number in range(4)]
    theirs = tt.prepare(rows[1:3], gpt2, chat_template=QUOTING, system="Unused.", prompt_only=prompt_only)
    assert records(tt.prepare(rows, gpt2, chat_template="chatml").without(theirs)) == [0, 3]


@pytest.mark.parametrize("system", [None, "Be brief, please."])
def test_a_system_message_that_is_no_records_own_does_not_count(gpt2, system):
    own = tt.prepare([chat("Yes", "A passage."), chat("No", "A passage.")], gpt2, chat_template=QUOTING)
    given = tt.prepare([chat("Yes"), chat("Maybe")], gpt2, chat_template=QUOTING, system=system)
    assert records(own.without(given)) == records(given.without(own)) == [1]


def test_stores_prepared_alike_differ_in_any_punctuation(gpt2):
    store = tt.prepare([chat(sign) for sign in [")", "))", ");", "+"]], gpt2, chat_template="chatml")
    assert records(store.without(store[:1])) == [1, 2, 3]


def test_a_field_that_is_one_sign_counts_across_templates(gpt2):
    rows = [chat(sign) for sign in "+-<>?"]
    ours, theirs = (tt.prepare(rows, gpt2, chat_template=template) for template in ("chatml", QUOTING))
    assert records(ours.without(theirs[[0, 4]])) == records(theirs.without(ours[[0, 4]])) == [1, 2, 3]
