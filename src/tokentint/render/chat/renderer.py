"""The `chat` and `preference` recipes."""

import datetime
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tokentint.config.preparing import PrepareSettings
from tokentint.core.arrays import offsets_of
from tokentint.core.notes import note
from tokentint.core.pieces import Json, Pieces, TokenizerFacts
from tokentint.core.records import Problem, Records
from tokentint.core.spans import Layout, ViewLayout
from tokentint.errors import RecipeError, SettingError
from tokentint.render.base import Rendered
from tokentint.render.chat.cache import LABEL, Plan, Planner
from tokentint.render.chat.input import shapes
from tokentint.render.chat.input.messages import Conversation, RowError
from tokentint.render.chat.profile import learn
from tokentint.render.chat.roles import ROLES
from tokentint.render.chat.tracing.sandbox import compile_template

LABELLED_FALSE = note("labelled_false")
IDENTICAL = note("identical_pair")
ODD_LABEL = note("odd_label")
_RESERVED = ("messages", "tools", "add_generation_prompt")


def _template_text(template: str | os.PathLike[str]) -> str:
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return template
    try:
        return Path(os.path.expanduser(template)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise RecipeError(
            f"Cannot read the chat template {template}: {cause}.\nGive --chat-template a Jinja file."
        ) from None


def _sources(facts: TokenizerFacts, settings: PrepareSettings) -> dict[str, str]:
    if settings.chat_template is not None:
        return {"default": _template_text(settings.chat_template)}
    if "default" not in facts.chat_templates:
        others = f" (only {', '.join(facts.chat_templates)})" if facts.chat_templates else ""
        raise RecipeError(
            f"The tokenizer has no default chat template{others}. Pass one with --chat-template FILE, "
            "or use the tokenizer of an instruction-tuned model."
        )
    return {name: text for name, text in facts.chat_templates.items() if name in ("default", "tool_use")}


def _literal(value: Any) -> str:
    """A JSON value as Jinja writes it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


class _Base:
    """What the two recipes share."""

    name: str

    def __init__(
        self, facts: TokenizerFacts, settings: PrepareSettings, fields: dict[str, tuple[str, ...]]
    ) -> None:
        self._variables, columns = dict(settings.variables or {}), dict(settings.fields or {})
        for name, value in self._variables.items():
            if name in _RESERVED or not name.isidentifier():
                raise SettingError(f"--var {name}: a template variable cannot have this name.")
            try:
                json.dumps(value)
            except (TypeError, ValueError):
                raise SettingError(f"--var {name}: the value must be one that JSON can hold.") from None
        if "" in settings.stop_tokens:
            raise SettingError("--stop-token cannot be empty.")
        self._settings = settings
        self._fields = shapes.columns_of(fields, columns)
        self._date = settings.date if isinstance(settings.date, datetime.date) else datetime.date.today()
        self._dialects = {
            name: learn(source, facts, self._variables, self._date, tuple(settings.stop_tokens))
            for name, source in _sources(facts, settings).items()
        }
        templates = [compile_template(dialect.form.source) for dialect in self._dialects.values()]
        self._words = frozenset().union(*(template.words for template in templates))
        self.reads_clock = any(template.reads_clock for template in templates)
        self._planners: dict[str, Planner] = {}
        self.warnings = self._template_warnings()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_planners": {}}

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(column for columns in self._fields.values() for column in columns))

    @property
    def key(self) -> Json:
        settings = self._settings
        return {
            "recipe": self.name,
            "templates": {name: dialect.form.source for name, dialect in self._dialects.items()},
            "system": settings.system,
            "variables": self._variables,
            "date": self._date.isoformat() if self.reads_clock else None,
            "stop_tokens": list(self.stop_tokens),
            "fields": dict(sorted((settings.fields or {}).items())),
            "prompt_only": settings.prompt_only,
        }

    @property
    def markers(self) -> frozenset[str]:
        return frozenset().union(*(dialect.markers for dialect in self._dialects.values()))

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(stop for dialect in self._dialects.values() for stop in dialect.stops))

    @property
    def serving_templates(self) -> dict[str, str]:
        """The templates, with the variables and the system message of training as their defaults."""
        served = {}
        for name, dialect in self._dialects.items():
            lines = [
                f"{{% if {key} is not defined %}}{{% set {key} = {_literal(value)} %}}{{% endif %}}\n"
                for key, value in self._variables.items()
            ]
            if (system := self._settings.system) is not None:
                content = [{"type": "text", "text": system}] if dialect.form.parts else system
                first = _literal([{"role": "system", "content": content}])
                lines.append(
                    '{% if messages[0]["role"] not in ("system", "developer") %}'
                    f"{{% set messages = {first} + messages %}}{{% endif %}}\n"
                )
            served[name] = "".join(lines) + dialect.form.source
        return served

    def _template_warnings(self) -> tuple[str, ...]:
        found = [warning for dialect in self._dialects.values() for warning in dialect.warnings]
        for name in self._variables:
            if name not in self._words:
                found.append(f"The chat template never reads the variable {name}.")
        return tuple(dict.fromkeys(found))

    def _pieces(self, conversation: Conversation) -> tuple[Plan, Any]:
        name = "tool_use" if conversation.tools and "tool_use" in self._dialects else "default"
        if name not in self._planners:
            self._planners[name] = Planner(self._dialects[name], self._settings.prompt_only)
        return self._planners[name].pieces(conversation)

    def _render_row(self, row: shapes.Row) -> tuple[list[tuple[Plan, Any]], Any]:
        """The pieces of each view, and what the recipe keeps beside them."""
        raise NotImplementedError

    def _render(self, records: Records) -> tuple[Rendered, list[Any]]:
        texts: list[str] = []
        labels: list[bytes] = []
        lengths: list[int] = []
        rows: list[int] = []
        besides: list[Any] = []
        problems = dict(records.problems)
        notes: dict[str, list[int]] = {}
        for at, row in enumerate(shapes.rows_of(records, self._fields)):
            if at in problems:
                continue
            try:
                views, beside = self._render_row(row)
            except RowError as error:
                problems[at] = error.problem
                continue
            except shapes.MissingFieldError as error:
                problems[at] = self._missing(records, at, error.args[0])
                continue
            for plan, pieces in views:
                texts += pieces
                labels.append(plan.labels)
                lengths += plan.lengths
                for key in plan.notes:
                    if notes.setdefault(key, [])[-1:] != [at]:
                        notes[key].append(at)
            for _ in views[0][0].lengths:
                rows.append(at)
                besides.append(beside)
        label = np.frombuffer(b"".join(labels), LABEL)
        flat = Pieces(
            texts,
            np.full(len(texts), -1, np.int32),
            label["role"].copy(),
            label["turn"].copy(),
            label["flags"].copy(),
            offsets_of(np.array(lengths, np.int64)),
        )
        return Rendered(flat, np.array(rows, np.int64), dict(sorted(problems.items())), notes), besides

    def _missing(self, records: Records, at: int, field: str) -> Problem:
        usual = ("prompt", "instruction") if field == "messages" else ()
        others = {"output": ("completion",), "completion": ("output",)}.get(field, usual)
        columns = [column for name in (field, *others) for column in self._fields[name]]
        for column in columns:
            if records.columns[column][at] is None:
                return Problem("null field", f'"{column}" is null, and the {self.name} recipe needs it.')
        has = ", ".join(f'"{name}"' for name in records.names(at)) or "no fields"
        return Problem(
            "missing field",
            f'there is no "{next(iter(columns), field)}", which the {self.name} recipe needs. '
            f"The record has {has}. Name the column with --field {field}=COLUMN.",
        )


class ChatRenderer(_Base):
    """Renders conversations through a chat template. A record gives one example or several."""

    name = "chat"

    def __init__(self, facts: TokenizerFacts, settings: PrepareSettings) -> None:
        super().__init__(facts, settings, shapes.CHAT_FIELDS)

    @property
    def layout(self) -> Layout:
        task = "prompt" if self._settings.prompt_only else "generate"
        return Layout(task, ROLES, label="boolean", label_names=("false", "true"))  # type: ignore[arg-type]

    def render(self, records: Records) -> Rendered:
        rendered, besides = self._render(records)
        extra = (
            [{"reference": text} if text is not None else {} for _, text in besides]
            if self._settings.prompt_only
            else None
        )
        labels = [label for label, _ in besides]
        if "" in labels:
            rows = {int(row) for row, label in zip(rendered.record, labels, strict=True) if label == ""}
            rendered.notes[ODD_LABEL] = sorted(rows)
        false = [
            row for row, (label, _) in zip(rendered.record.tolist(), besides, strict=True) if label == "false"
        ]
        if false and not self._settings.prompt_only:
            rendered.notes[LABELLED_FALSE] = sorted(set(false))
        return replace(rendered, label=[label or None for label in labels], extra=extra)

    def _render_row(self, row: shapes.Row) -> tuple[list[tuple[Plan, Any]], Any]:
        settings, reference = self._settings, None
        conversation = shapes.conversation_of(row, settings.system, self._words, not settings.prompt_only)
        if settings.prompt_only:
            conversation, reference = shapes.without_answer(conversation)
        return [self._pieces(conversation)], (shapes.label_of(row) if "label" in row else None, reference)


class PreferenceRenderer(_Base):
    """Renders a prompt with its chosen and its rejected answer, as two views of one example."""

    name = "preference"

    def __init__(self, facts: TokenizerFacts, settings: PrepareSettings) -> None:
        if settings.prompt_only:
            raise SettingError(
                "The preference recipe has no prompt-only form. Use --recipe chat for prompts."
            )
        super().__init__(facts, settings, shapes.PAIR_FIELDS)

    @property
    def layout(self) -> Layout:
        return Layout(
            "preference", ROLES, (ViewLayout("chosen", "chosen_"), ViewLayout("rejected", "rejected_"))
        )

    def render(self, records: Records) -> Rendered:
        rendered, identical = self._render(records)
        if any(identical):
            rendered.notes[IDENTICAL] = rendered.record[np.array(identical)].tolist()
        return rendered

    def _render_row(self, row: shapes.Row) -> tuple[list[tuple[Plan, Any]], Any]:
        views = []
        pair = shapes.pair_of(row, self._settings.system, self._words)
        for side, conversation in zip(("chosen", "rejected"), pair, strict=True):
            try:
                views.append(self._pieces(conversation))
            except RowError as error:
                raise RowError(
                    error.problem.reason, f"with the {side} answer, {error.problem.message}"
                ) from None
            if len(views[-1][0].lengths) > 1:
                raise RowError(
                    "rewritten answer",
                    f"the {side} answer has several assistant turns, and the chat template rewrites the "
                    "earlier ones, so no one sequence holds them as they were generated.",
                )
        return views, pair[0] == pair[1]
