"""Notes: why a record that was kept deserves a warning.

A note is a code with fields, in one string so that it can be a key. That string is what shards hold, so
rewording a sentence here changes no store. A code is never removed: old stores may have it.

>>> note("capped_characters", column="text", cap=2000)
'capped_characters {"cap":2000,"column":"text"}'
>>> sentence(_)
'"text" was cut to its cap of 2,000 characters'
"""

import msgspec

from tokentint.core.notes import about_fields, about_records, about_templates
from tokentint.wording import option, spell

SENTENCES = about_fields.SENTENCES | about_records.SENTENCES | about_templates.SENTENCES
"""Each reads well after "12 records: "."""

_SWITCHES = {name: option(name, True) for name in ("keep_false", "allow_special")}


def note(code: str, **fields: object) -> str:
    """The string that stands for a note, in a renderer's output and in shards."""
    assert code in SENTENCES, f"Add a sentence for {code} to core/notes/."
    return f"{code} {msgspec.json.encode(fields, order='sorted').decode()}" if fields else code


def sentence(stored: str) -> str:
    """A note in words. Stores of format 1 hold the words themselves."""
    code, _, fields = stored.partition(" ")
    if code not in SENTENCES:
        return stored
    return spell(SENTENCES[code].format(**_SWITCHES | msgspec.json.decode(fields or "{}")))
