"""Writing a tokenizer as a folder that both transformers and `load_tokenizer` read."""

import json
from collections.abc import Sequence
from pathlib import Path

from tokentint.core.pieces import Json
from tokentint.errors import TokenizerError
from tokentint.tokenize.backends.ranks import Ranks
from tokentint.tokenize.backends.spec import NAMES, Spec
from tokentint.tokenize.backends.spm import SentencePiece
from tokentint.tokenize.loading.model_folder import OWN_KEY, RANKS_FILE, SENTENCEPIECE_FILE, TEMPLATES_FOLDER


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
    own: Json = {}
    added = list(spec.added)
    if isinstance(spec.model, Ranks):
        files[RANKS_FILE], own["pattern"] = spec.model.data, spec.model.pattern
    elif isinstance(spec.model, SentencePiece):
        symbols = [token for token in spec.model.symbols() if token.id not in spec.added_by_id]
        files[SENTENCEPIECE_FILE], own["symbols"] = spec.model.data, [token.id for token in symbols]
        added = sorted(added + symbols, key=lambda token: token.id)
    files["tokenizer.json"] = spec.model.as_pipeline(added).to_json(added, spec.post_processor)

    # This class takes tokenizer.json as it is, in transformers 4 and 5.
    config: Json = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    for key, spelling in spec.named.items():
        if spelling not in spec.added_ids:
            # transformers would turn an ordinary token into a special one, and so change ids.
            own.setdefault("named", {})[key] = spelling
        elif key in NAMES:
            config[key] = spelling
        else:
            config.setdefault("extra_special_tokens", {})[key] = spelling
    if spec.max_length:
        config["model_max_length"] = spec.max_length
    if list(chat_templates) == ["default"]:
        config["chat_template"] = chat_templates["default"]
    elif chat_templates:
        config["chat_template"] = [
            {"name": name, "template": text} for name, text in sorted(chat_templates.items())
        ]
    files["tokenizer_config.json"] = _json(config | ({OWN_KEY: own} if own else {}))

    stops = [_stop_id(spec, stop) for stop in dict.fromkeys((*stop_tokens, *spec.stops))]
    ids = {f"{key}_id": spec.named_id(key) for key in ("bos_token", "pad_token") if key in spec.named}
    files["generation_config.json"] = _json(ids | ({"eos_token_id": stops} if stops else {}))
    return files


def _stop_id(spec: Spec, spelling: str) -> int:
    id = spec.token_id(spelling)
    if id is None:
        raise TokenizerError(
            f"The stop token {spelling!r} is not one token.\nName one that the tokenizer has."
        )
    return id


def _json(value: Json) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"
