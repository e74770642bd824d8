"""Reading a model's folder: `tokenizer.json` and the configuration files beside it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from tokentint.core.pieces import Json
from tokentint.errors import TokenizerError
from tokentint.tokenize.backends.pipeline import Pipeline, TokenizerFile, read_tokenizer_file
from tokentint.tokenize.backends.ranks import Ranks
from tokentint.tokenize.backends.spec import NAMES, Added, Model, Spec, add_tokens, leading_id
from tokentint.tokenize.backends.spm import SentencePiece
from tokentint.tokenize.loading import mistral
from tokentint.tokenize.loading.families import FAMILIES, GENERIC, Family, choose_class

OWN_KEY = "tokentint"
"""In a saved `tokenizer_config.json`: what transformers has no place for."""
RANKS_FILE, SENTENCEPIECE_FILE = "source.ranks", "source.spm"
TEMPLATES_FOLDER = "additional_chat_templates"
_NOT_FOLLOWED = {
    "split_special_tokens": "special tokens in a template stay tokens",
    "fast_tokenizer_files": "tokenizer.json is used",
}


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > 2**29:
            raise TokenizerError(
                f"{path} is over 512 MB, too large for a tokenizer.\nPass the model's folder to --tokenizer."
            )
        return path.read_bytes()
    except OSError as error:
        raise TokenizerError(f"{path} cannot be read: {error.strerror}.\nCheck --tokenizer.") from None


def read_config(path: Path) -> Json:
    """A JSON object, or an empty one if there is no such file."""
    import json  # Not msgspec: some models' files hold Infinity.

    if not path.is_file():
        return {}
    try:
        config = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise TokenizerError(f"{path} is not valid JSON: {error}.\nFix it, or download it again.") from None
    if not isinstance(config, dict):
        raise TokenizerError(f"{path} does not hold a JSON object.\nFix it, or download it again.")
    return config


class Folder:
    """The small files of a model, read once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_config = read_config(path / "config.json")
        config = read_config(path / "tokenizer_config.json")
        token_map = {} if "added_tokens_decoder" in config else read_config(path / "special_tokens_map.json")
        self.config = config | token_map
        self._extra = _unnamed_tokens(config, token_map)
        self._model_specific = [
            file.get(key)
            for file in (config, token_map)
            for key in ("extra_special_tokens", "model_specific_special_tokens")
        ]

    @property
    def declared_class(self) -> str | None:
        return self.config.get("tokenizer_class") or self.model_config.get("tokenizer_class")

    def tokenizer_class(self, name: str, pipeline: Pipeline) -> str | None:
        return choose_class(name, self.declared_class, self.model_config.get("model_type"), pipeline)

    def named(self, family: Family, pad_in_file: str | None) -> dict[str, Added]:
        """The named tokens, without ids, in the order in which transformers adds them."""
        given = {key: value for key, value in self.config.items() if key.endswith("_token")}
        for tokens in self._model_specific:
            if isinstance(tokens, dict):
                given |= tokens
        merged = dict.fromkeys(NAMES) | {"pad_token": pad_in_file} | family.named | given
        return {
            key: _special(value) for key, value in merged.items() if value and isinstance(value, str | dict)
        }

    def listed(self, in_file: list[Added], named: Iterable[Added]) -> list[Added]:
        """The added tokens that the files list, in the order of their ids."""
        if "added_tokens_decoder" in self.config:
            tokens = {
                int(id): msgspec.convert(
                    {"special": False, "normalized": not token.get("special")} | token | {"id": 0}, Added
                )
                for id, token in self.config["added_tokens_decoder"].items()
            }
        else:
            special = {token.content for token in (*named, *self.extra())}
            tokens = {
                id: Added(id, content, normalized=content not in special, special=content in special)
                for content, id in read_config(self.path / "added_tokens.json").items()
            }
            tokens |= {token.id: token for token in in_file}
        return [tokens[id] for id in sorted(tokens)]

    def extra(self) -> list[Added]:
        """Special tokens without a name."""
        return [_special(token) for token in self._extra]

    def with_settings(self, spec: Spec) -> Spec:
        """Add the chat templates, the stop tokens and the maximum length."""
        ids = self._stop_ids()
        stops = [spec.spelling(id) for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)]
        inner = self.model_config.get("text_config") or self.model_config
        lengths = (
            self.config.get("model_max_length"),
            inner.get("max_position_embeddings"),
            inner.get("n_positions"),
        )
        return replace(
            spec,
            stops=tuple(dict.fromkeys(stop for stop in stops if stop)) or spec.stops,
            chat_templates=self._templates() or spec.chat_templates,
            max_length=next(filter(None, map(stated_length, lengths)), None),
        )

    def _stop_ids(self) -> Any:
        """The `eos_token_id` of the generation config that transformers gives the model."""
        generation = self.path / "generation_config.json"
        if generation.is_file():
            return read_config(generation).get("eos_token_id")
        # A model with several parts keeps it with the part that writes text.
        parts = (self.model_config.get(name) for name in ("decoder", "generator", "text_config"))
        configs = (self.model_config, *(part for part in parts if isinstance(part, dict)))
        return next((each["eos_token_id"] for each in configs if each.get("eos_token_id") is not None), None)

    def _templates(self) -> dict[str, str]:
        files = {"default": self.path / "chat_template.jinja"}
        files |= {path.stem: path for path in sorted((self.path / TEMPLATES_FOLDER).glob("*.jinja"))}
        found = {
            # As Python reads a text file, which is what transformers does.
            name: read_bytes(path).decode().replace("\r\n", "\n").replace("\r", "\n")
            for name, path in files.items()
            if path.is_file()
        }
        stated = self.config.get("chat_template") or read_config(self.path / "chat_template.json").get(
            "chat_template"
        )
        return found or by_name(stated)

    def saved_model(self) -> Model | None:
        """The rank file or SentencePiece model that `Tokenizer.save` put here."""
        own = self.config.get(OWN_KEY, {})
        if "pattern" in own and (self.path / RANKS_FILE).is_file():
            ranks = Ranks(read_bytes(self.path / RANKS_FILE), own["pattern"])
            ranks.check(str(self.path / RANKS_FILE))
            return ranks
        if "symbols" in own and (self.path / SENTENCEPIECE_FILE).is_file():
            return SentencePiece(read_bytes(self.path / SENTENCEPIECE_FILE))
        return None


def from_folder(folder: Folder, class_name: str, file: TokenizerFile) -> Spec:
    """What transformers' class of that name makes of the folder."""
    pipeline, in_file = file.pipeline, file.added
    family = FAMILIES[class_name]
    named = folder.named(family, file.pad_token)
    spellings = {key: token.content for key, token in named.items()}
    pipeline = pipeline.changed_to(family.rebuild(pipeline, folder.config | spellings))
    tokens = [*(in_file if class_name == GENERIC else ()), *folder.listed(in_file, named.values())]
    tokens = [
        replace(token, special=True) if token.content in spellings.values() else token for token in tokens
    ]
    extra = folder.extra()
    if class_name == "T5Tokenizer" and not any("<extra_id_" in token.content for token in extra):
        extra += [Added(0, f"<extra_id_{n}>") for n in range(folder.config.get("extra_ids", 100))]
    known = {token.content for token in tokens}
    tokens += [token for token in (*named.values(), *extra) if token.content not in known]
    if class_name.startswith("Qwen"):
        tokens += [Added(0, token.content) for token in (*named.values(), *extra)]
    added = add_tokens(pipeline, (), tokens)

    warnings = tuple(
        f"The tokenizer_config.json sets {setting}, which is not followed: {effect}. "
        "AutoTokenizer can give other ids."
        for setting, effect in _NOT_FOLLOWED.items()
        if folder.config.get(setting)
    )
    if mistral.may_need_fix(folder.model_config, Spec(pipeline, added)):
        is_list = file.lists_pre_tokenizers if class_name == GENERIC else len(pipeline.pre_tokenizer) > 1
        if folder.config.get(mistral.SETTING):
            pipeline = mistral.with_fixed_pattern(pipeline, is_list)
        elif mistral.SETTING not in folder.config:
            warnings += mistral.unfixed_warnings(folder.model_config, pipeline)

    own = folder.config.get(OWN_KEY, {})
    model = folder.saved_model()
    if model is not None:
        added = tuple(token for token in added if token.id not in own.get("symbols", ()))
    spec = Spec(
        model or pipeline, added, spellings | own.get("named", {}), file.post_processor, warnings=warnings
    )
    return folder.with_settings(replace(spec, post_processor=family.post_processor(spec)))


def from_json(data: bytes, place: str) -> Spec:
    """A `tokenizer.json` as it is. A token that it puts first is its BOS."""
    file = read_tokenizer_file(data, place)
    spec = Spec(file.pipeline, add_tokens(file.pipeline, (), file.added), post_processor=file.post_processor)
    ids = {"bos_token": leading_id(file.post_processor), "unk_token": file.pipeline.unknown}
    named = {key: spec.added_by_id[id].content for key, id in ids.items() if id in spec.added_by_id}
    if file.pad_token and spec.token_id(file.pad_token) is not None:
        named["pad_token"] = file.pad_token
    return replace(spec, named=named)


def by_name(templates: Any) -> dict[str, str]:
    """Chat templates, from any of the forms in which transformers keeps them."""
    if isinstance(templates, list):
        templates = {each["name"]: each["template"] for each in templates}
    return msgspec.convert(
        {"default": templates} if isinstance(templates, str) else templates or {}, dict[str, str]
    )


def stated_length(length: object) -> int | None:
    """transformers writes 1e30 for none."""
    return int(length) if isinstance(length, int | float) and 0 < length < 10**9 else None


def _unnamed_tokens(config: Json, token_map: Json) -> list[str | Json]:
    """The lists of `tokenizer_config.json` and `special_tokens_map.json`, as transformers joins them."""
    new_key, old_key = "extra_special_tokens", "additional_special_tokens"
    stated = (config.get(new_key) or config.get(old_key, config.get(new_key)), token_map.get(new_key))
    lists = [each for each in stated if isinstance(each, list)]
    if not lists:
        lists = [each for each in [(config | token_map).get(old_key)] if isinstance(each, list)]
    return [token for each in lists for token in each]


def _special(token: str | Json) -> Added:
    stated = {"content": token} if isinstance(token, str) else token
    return msgspec.convert(stated | {"id": 0, "special": True}, Added)
