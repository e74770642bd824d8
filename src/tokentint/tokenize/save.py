"""Writing a tokenizer as a folder that both transformers and `load_tokenizer` read."""

import json
from collections.abc import Sequence
from pathlib import Path

from tokentint.core.pieces import Json
from tokentint.tokenize.backends.pipeline import Pipeline
from tokentint.tokenize.backends.ranks import Ranks
from tokentint.tokenize.backends.spec import NAMES, Spec
from tokentint.tokenize.backends.spm import SentencePiece
from tokentint.tokenize.mistakes import unknown_token

PRIVATE_KEY = "tokentint"
"""In a saved `tokenizer_config.json`: what transformers has no place for."""
RANKS_FILE, SENTENCEPIECE_FILE = "source.ranks", "source.spm"
TEMPLATES_FOLDER = "additional_chat_templates"


def save(spec: Spec, folder: Path, chat_templates: dict[str, str], stop_tokens: Sequence[str]) -> None:
    files = _files(spec, chat_templates, stop_tokens)
    folder.mkdir(parents=True, exist_ok=True)
    # Template files win over the configuration, so those of an earlier tokenizer must not stay.
    for stale in (folder / "chat_template.jinja", *(folder / TEMPLATES_FOLDER).glob("*.jinja")):
        stale.unlink(missing_ok=True)
    for name, data in files.items():
        # In a hub cache the old file is a link to a blob that other revisions share.
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_bytes(data)


def _files(spec: Spec, chat_templates: dict[str, str], stop_tokens: Sequence[str]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    private: Json = {}
    model, added = spec.model, list(spec.added)
    # transformers gets a converted model. The original goes beside it, for `load_tokenizer`.
    if isinstance(model, Ranks):
        files[RANKS_FILE], private["pattern"] = model.data, model.pattern
        model = model.as_pipeline(added)
    elif isinstance(model, SentencePiece):
        symbols = [token for token in model.symbols() if token.id not in spec.added_by_id]
        files[SENTENCEPIECE_FILE], private["symbols"] = model.data, [token.id for token in symbols]
        added = sorted(added + symbols, key=lambda token: token.id)
        model = model.as_pipeline()
    assert isinstance(model, Pipeline)
    files["tokenizer.json"] = model.to_json(added, spec.post_processor)

    # This class takes tokenizer.json as it is, in transformers 4 and 5.
    config: Json = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    for key, spelling in spec.named.items():
        if spelling not in spec.added_ids:
            # transformers would turn an ordinary token into a special one, and so change ids.
            private.setdefault("named", {})[key] = spelling
        elif key in NAMES:
            config[key] = spelling
        else:
            config.setdefault("extra_special_tokens", {})[key] = spelling
    if spec.max_length:
        config["model_max_length"] = spec.max_length
    if list(chat_templates) == ["default"]:
        config["chat_template"] = chat_templates["default"]
    elif chat_templates:
        by_name = sorted(chat_templates.items())
        config["chat_template"] = [{"name": name, "template": text} for name, text in by_name]
    files["tokenizer_config.json"] = _json(config | ({PRIVATE_KEY: private} if private else {}))

    stops = [_stop_id(spec, stop) for stop in dict.fromkeys((*stop_tokens, *spec.stops))]
    ids = {f"{key}_id": spec.named_id(key) for key in ("bos_token", "pad_token") if key in spec.named}
    files["generation_config.json"] = _json(ids | ({"eos_token_id": stops} if stops else {}))
    return files


def _stop_id(spec: Spec, spelling: str) -> int:
    id = spec.token_id(spelling)
    if id is None:
        raise unknown_token(f"The stop token {spelling!r} is not one token.\nName one of the tokenizer's.")
    return id


def _json(value: Json) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"
