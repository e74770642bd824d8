"""What a checkpoint needs beside its weights, to be served as it was trained: template and stop tokens."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

import transformers

from tokentint.plan import Mix
from tokentint.store import Store
from tokentint.tokenize.loading.model_folder import by_name
from tokentint.wording import warn

_TrainerBase: Any = object
"""Stands for the trainer that a mixin is put before, whose attributes it uses."""

_DEFAULT_LINE = re.compile(
    r'\{% if (\w+ is not defined|messages\[0\]\["role"\] not in \("system", "developer"\)) %\}'
    r"\{% set [^\n]* %\}\{% endif %\}\n"
)
"""A line that a store puts before its chat template, to make a variable or a system message the default."""


def _trained_stores(data: Store | Mix) -> dict[str, Store]:
    if isinstance(data, Store):
        return {"store": data}
    weights = data.weights or [1] * len(data.stores)
    return {name: store for (name, store), weight in zip(data.stores.items(), weights, strict=True) if weight}


def saved_tokenizer(data: Store | Mix) -> Any:
    """The tokenizer to save in checkpoints: the stores', with added tokens and their shared chat template."""
    stores = {name: store for name, store in _trained_stores(data).items() if store.tokenizer_path.is_dir()}
    # Plain text has no prompts, so it goes with any template.
    stores = {name: store for name, store in stores.items() if store.layout.task != "text"} or stores
    if not stores:
        return None
    first_name, first = next(iter(stores.items()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(first.tokenizer_path)
    templates = {name: _templates_of(store) for name, store in stores.items()}
    first_templates = templates[first_name]
    if others := [name for name in templates if _bodies(templates[name]) != _bodies(first_templates)]:
        warn(
            f"The mix's stores have different chat templates. Checkpoints get that of {first_name}, which "
            f"does not give the prompts of {', '.join(map(str, others))}. To choose, pass the trainer "
            "processing_class=AutoTokenizer.from_pretrained(store.tokenizer_path) for one of the stores.",
            stacklevel=4,
        )
    elif any(each != first_templates for each in templates.values()):
        shared = {kind: _with_shared_defaults(templates.values(), kind) for kind in first_templates}
        tokenizer.chat_template = shared["default"] if list(shared) == ["default"] else shared
    return tokenizer


def _templates_of(store: Store) -> dict[str, str]:
    """By name, such as "default" and "tool_use". A large tokenizer is too slow to load for each store."""
    config = json.loads((store.tokenizer_path / "tokenizer_config.json").read_bytes())
    return by_name(config.get("chat_template") or None)


def _split(template: str) -> tuple[list[str], str]:
    """The lines that set defaults, and the template after them."""
    defaults = []
    while line := _DEFAULT_LINE.match(template):
        defaults.append(line[0])
        template = template[line.end() :]
    return defaults, template


def _bodies(templates: dict[str, str]) -> dict[str, str]:
    return {kind: _split(template)[1] for kind, template in templates.items()}


def _with_shared_defaults(stores_templates: Iterable[dict[str, str]], kind: str) -> str:
    """One store's system message must not become the default for a model that was trained on several."""
    (defaults, body), *others = (_split(templates[kind]) for templates in stores_templates)
    return "".join(line for line in defaults if all(line in theirs for theirs, _ in others)) + body


class SavesStopTokens(_TrainerBase):
    """Goes before a trainer class among the bases. Its constructor calls `_stop_where_trained`."""

    def _stop_where_trained(self, data: Store | Mix) -> None:
        infos = [store.tokenizer_info for store in _trained_stores(data).values()]
        stops = _StopTokens([id_ for info in infos for id_ in info.stop_ids])
        stops.add_to(self.model)
        self.add_callback(stops)
        without_id = dict.fromkeys(stop for info in infos for stop in info.stop_tokens[len(info.stop_ids) :])
        if without_id:
            warn(
                f"Turns end with {', '.join(without_id)}, which is not one token, so the saved model will "
                "not stop there by itself. Add it to the tokenizer, or generate with "
                f"stop_strings={[*without_id]}.",
                stacklevel=4,
            )

    def save_model(self, output_dir: str | None = None, *more: Any, **options: Any) -> None:
        """PEFT saves an adapter without the generation config of its model."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        config = getattr(model, "generation_config", None)
        if hasattr(model, "peft_config") and config is not None and self.args.should_save:
            folder = output_dir or self.args.output_dir
            os.makedirs(folder, exist_ok=True)
            # Unlike save_pretrained, this cannot fail a checkpoint over the base model's sampling settings.
            config.to_json_file(os.path.join(folder, transformers.utils.GENERATION_CONFIG_NAME))
        super().save_model(output_dir, *more, **options)


class _StopTokens(transformers.TrainerCallback):
    def __init__(self, ids: list[int]) -> None:
        self.ids = ids

    def add_to(self, model: Any) -> None:
        """The model's own stop tokens stay, and stay first."""
        if (config := getattr(model, "generation_config", None)) is None:
            return
        present = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id or []
        if not set(present).issuperset(self.ids):
            config.eos_token_id = list(dict.fromkeys([*present, *self.ids]))

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """With `model_init`, training starts from another model than the constructor had."""
        self.add_to(model)
