"""Write docs/reference.md from the declared settings, the commands and the docstrings: `make reference`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import tokentint as tt
from tokentint.cli.app import app
from tokentint.cli.flags import FLAGS
from tokentint.config.batching import LoaderSettings
from tokentint.config.declaring import Setting, Settings
from tokentint.config.preparing import PrepareSettings

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
ERRORS = "## Errors\n"
"""From this heading on, the page is written by hand."""

_OPENING = """\
# Reference

<!-- Down to "Errors", scripts/make_reference.py writes this page from the source: make reference -->

A setting has one name in Python and in TOML, and a flag in the command. `help(tt.prepare)` and
`tokentint prepare --help` show the same texts. The last column says what a setting changes:

- **content**: it is part of a store's key, so another value makes another store.
- **order**: it is part of a loader's checkpoint, so a run cannot resume with another value.
"""


def table(heading: list[str], rows: list[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def first_paragraph(thing: Any) -> str:
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def setting_row(setting: Setting) -> list[str]:
    flag = f"`{FLAGS[setting.name]} {setting.takes}".strip() + "`" if setting.name in FLAGS else ""
    is_plain = setting.default is None or setting.default == ()
    choices = f" One of {', '.join(f'`{each}`' for each in setting.choices)}." if setting.choices[1:] else ""
    return [
        f"`{setting.name}`",
        "" if setting.flag is None else flag,
        "" if is_plain else f"`{setting.default!r}`",
        setting.doc + choices,
        "" if setting.affects == "neither" else setting.affects,
    ]


def settings_of(whole: type[Settings]) -> Iterator[str]:
    for group in reversed(whole.__bases__):
        yield f"**{first_paragraph(group)}**\n"
        rows = [setting_row(setting) for setting in group.declared().values()]
        yield table(["name", "flag", "default", "meaning", "changes"], rows)


def call_of(name: str, thing: Any) -> str:
    """Such as `split(validation, *, seed=0)`. Declared settings have their own tables."""
    if not callable(thing):
        return f"`{name}`"
    declared = getattr(thing.__init__ if inspect.isclass(thing) else thing, "settings", Settings).declared()
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self"
        and not (parameter.name in declared and parameter.kind is parameter.KEYWORD_ONLY)
    ]
    text = str(inspect.Signature(parameters))[1:-1] + (", **settings" if declared else "")
    return f"`{name}({text})`"


def python_names() -> Iterator[str]:
    things = {name: getattr(tt, name) for name in tt.__all__}
    given_out = (tt.Example, tt.Mix, tt.Store, tt.Tokenizer, tt.TokentintError)
    rows = [
        [f"`{name}`" if thing in given_out else call_of(name, thing), first_paragraph(thing)]
        for name, thing in things.items()
    ]
    yield table(["`tokentint.`", ""], [[re.sub(r"<factory>", "...", cell) for cell in row] for row in rows])
    for name in ("Store", "Example", "Loader", "Mix", "Tokenizer", "Accuracy"):
        members = {key: member for key, member in vars(things[name]).items() if not key.startswith("_")}
        rows = [[call_of(key, member), first_paragraph(member)] for key, member in members.items()]
        yield table(
            [f"`{name}.`", ""],
            [row for row, member in zip(rows, members.values(), strict=True) if is_documented(member)],
        )


def is_documented(member: Any) -> bool:
    return (inspect.isfunction(member) or hasattr(member, "__get__")) and bool(member.__doc__)


def commands() -> Iterator[str]:
    declared = PrepareSettings.declared() | LoaderSettings.declared()
    for name, command in app.commands.items():
        context = click.Context(command, info_name=f"tokentint {name}")
        yield f"### tokentint {name}\n"
        usage = command.get_usage(context).removeprefix("Usage: ")
        yield f"`{usage}`\n\n{inspect.cleandoc(command.help or '')}\n"
        options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
        shared = [each for each in options if each.name in declared and each.help == declared[each.name].doc]
        if rows := [each.get_help_record(context) for each in options if each not in shared]:
            yield table(["flag", "meaning"], [[f"`{flag}`", meaning] for flag, meaning in filter(None, rows)])
        if shared:
            yield f"It also takes these settings: {', '.join(f'`{each.opts[0]}`' for each in shared)}.\n"


def page() -> str:
    parts = [
        _OPENING,
        "## Settings of prepare\n",
        *settings_of(PrepareSettings),
        "## Settings of the loader\n",
        *settings_of(LoaderSettings),
        "## Commands\n",
        *commands(),
        "## Python\n",
        "`help()` on any of these gives more, with an example. [Training](training.md) has the adapters.\n",
        *python_names(),
        ERRORS + PAGE.read_text(encoding="utf-8").partition(ERRORS)[2],
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
