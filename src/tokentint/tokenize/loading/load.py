"""`load_tokenizer`: from whatever the user has to a `Tokenizer`."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from tokentint.errors import TokenizerError
from tokentint.tokenize.backends.pipeline import Pipeline, read_tokenizer_file
from tokentint.tokenize.backends.ranks import is_rank_file
from tokentint.tokenize.backends.spec import Added, Spec, add_tokens, wrapping
from tokentint.tokenize.backends.spm import from_sentencepiece
from tokentint.tokenize.loading import hub_models, mistral
from tokentint.tokenize.loading.families import FAMILIES, GENERIC
from tokentint.tokenize.loading.hub_cache import RANK_FILES
from tokentint.tokenize.loading.model_folder import (
    Folder,
    by_name,
    from_folder,
    from_json,
    read_bytes,
    stated_length,
)
from tokentint.tokenize.loading.presets import SpecialTokens, from_ranks
from tokentint.tokenize.tokenizer import Tokenizer

_RankOptions = tuple[str | None, str | None, SpecialTokens | None]
_RANK_FLAGS = ("--tokenizer-preset", "--tokenizer-pattern", "--special-token")
_RANK_ARGUMENTS = ("preset", "pattern", "special_tokens")


def load_tokenizer(
    source: str | os.PathLike[str] | Tokenizer | Any,
    preset: str | None = None,
    *,
    revision: str | None = None,
    pattern: str | None = None,
    special_tokens: SpecialTokens | None = None,
    bos_token: str | None = None,
    eos_token: str | None = None,
    pad_token: str | None = None,
    added_tokens: Sequence[str] = (),
) -> Tokenizer:
    """Load a tokenizer.

    `source` is a hub name, a model's folder, a `tokenizer.json`, a SentencePiece model, a tiktoken rank
    file, or an object from transformers, tokenizers or this function. A rank file needs a `preset`, or a
    `pattern` and any `special_tokens`. `added_tokens` become special tokens after the vocabulary, in order.
    `bos_token`, `eos_token` and `pad_token` must each spell one token, which may be an added one.
    """
    options = (preset, pattern, special_tokens)
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        try:
            spec = _from_name(name, revision, options)
            spec.adds_bos  # noqa: B018  Reads the post-processor, while its faults can still be named.
        except (msgspec.MsgspecError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise TokenizerError(
                f"The tokenizer files of {name} hold something unexpected: {error}.\n"
                "Download them again, or pass another tokenizer to --tokenizer."
            ) from error
    elif isinstance(source, Tokenizer):
        name, spec = source.name, source.spec
        _refuse(name, revision, options)
    else:
        name = getattr(source, "name_or_path", "") or type(source).__name__
        _refuse(name, revision, options)
        spec = _from_object(source)
    named = {"bos_token": bos_token, "eos_token": eos_token, "pad_token": pad_token}
    return Tokenizer(name, _with_named(_with_added(spec, added_tokens), name, named))


def _refuse(name: str, revision: str | None = None, options: _RankOptions = (None, None, None)) -> None:
    """Refuse options that would have no effect."""
    if revision is not None:
        raise TokenizerError(
            f"A revision needs a hub name, and {name} is not one.\nLeave out --tokenizer-revision."
        )
    if given := [at for at, option in enumerate(options) if option is not None]:
        arguments = [_RANK_ARGUMENTS[at] for at in given]
        way_out = f"Leave out {' and '.join(_RANK_FLAGS[at] for at in given)}."
        if "special_tokens" in arguments:
            way_out += " To add tokens, list them as added_tokens in a recipe or in load_tokenizer."
        raise TokenizerError(
            f"{name} is not a tiktoken rank file, so it takes no {' or '.join(arguments)}.\n{way_out}"
        )


def _from_name(name: str, revision: str | None, options: _RankOptions) -> Spec:
    path = Path(os.path.expanduser(name))
    ranks = any(option is not None for option in options)
    warnings: list[str] = []
    if name and os.path.exists(path):
        _refuse(name, revision)
    elif hub_models.is_hub_name(name):
        path = hub_models.fetch(name, revision, ranks, warnings.append)
    else:
        raise TokenizerError(
            f"There is no file or folder {name!r}.\n"
            "Pass --tokenizer a path that exists, or a hub name such as openai-community/gpt2."
        )
    spec = _from_folder(Folder(path), name, options) if path.is_dir() else _from_file(path, options)
    return _warn(spec, *warnings)


def _from_folder(folder: Folder, name: str, options: _RankOptions) -> Spec:
    path, ranks = folder.path, any(option is not None for option in options)
    if not ranks and (path / "tokenizer.json").is_file():
        return _as_auto_tokenizer(folder, name)
    described = bool(folder.declared_class or folder.model_config)
    if not ranks and described and _has_transformers():
        return _through_transformers(folder, name)
    files = [file for each in (*RANK_FILES, "*.model") for file in sorted(path.glob(each))]
    if not files:
        _refuse(name, None, options)
        raise TokenizerError(
            f"{name} has no tokenizer.json, SentencePiece model or rank file.\n"
            + ("Install transformers, which can convert older files." if described else "Check --tokenizer.")
        )
    spec = folder.with_settings(_from_file(files[0], options))
    return _warn(spec, _unchecked(name, files[0].name)) if described and not ranks else spec


def _from_file(path: Path, options: _RankOptions) -> Spec:
    data = read_bytes(path)
    if is_rank_file(data):
        return from_ranks(data, str(path), *options)
    if data.startswith(b"version https://git-lfs"):
        raise TokenizerError(f"{path} is a Git LFS pointer, not the file itself.\nRun `git lfs pull`.")
    _refuse(str(path), None, options)
    if path.suffix == ".json" or data[:100].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        spec = from_json(data, str(path))
        return _with_neighbours(spec, Folder(path.parent)) if path.name == "tokenizer.json" else spec
    if found := from_sentencepiece(data):
        return found
    raise TokenizerError(
        f"{path} is not a tokenizer.json, a SentencePiece model or a tiktoken rank file.\n"
        "Pass one of those, a model's folder or a hub name to --tokenizer."
    )


def _with_neighbours(spec: Spec, folder: Folder) -> Spec:
    """A `tokenizer.json` keeps its own ids, and takes names and templates from the files beside it."""
    assert isinstance(spec.model, Pipeline)
    family = FAMILIES[folder.tokenizer_class("", spec.model) or GENERIC]
    named = {
        key: each.content
        for key, each in folder.named(family, None).items()
        if each.content in spec.added_ids
    }
    if named and "pad_token" in spec.named and "pad_token" not in folder.config:
        named.setdefault("pad_token", spec.named["pad_token"])
    rebuilt = family.rebuild(spec.model, folder.config | family.named) is not spec.model
    fixed = folder.config.get(mistral.SETTING) and mistral.may_need_fix(folder.model_config, spec)
    spec = folder.with_settings(replace(spec, named=named or spec.named))
    if rebuilt or fixed:
        spec = _warn(
            spec,
            "This tokenizer.json is used as it is. AutoTokenizer rebuilds it from the files beside it, "
            f"and can give other ids: for those, pass the folder {folder.path} to --tokenizer.",
        )
    return spec


def _as_auto_tokenizer(folder: Folder, name: str) -> Spec:
    path = folder.path / "tokenizer.json"
    file = read_tokenizer_file(read_bytes(path), str(path))
    chosen = folder.tokenizer_class(name, file.pipeline)
    if chosen is None and _has_transformers() and "auto_map" not in folder.config:
        return _through_transformers(folder, name)
    spec = from_folder(folder, chosen or GENERIC, file)
    if "auto_map" in folder.config:
        return _warn(
            spec, f"{name} has tokenizer code of its own, which is never run. Its tokenizer.json is used."
        )
    return spec if chosen else _warn(spec, _unchecked(name, "tokenizer.json"))


def _has_transformers() -> bool:
    return importlib.util.find_spec("transformers") is not None


def _unchecked(name: str, file: str) -> str:
    return (
        f"The {file} of {name} is used as it is, and AutoTokenizer may give other ids for this kind of "
        "model. Install transformers to get exactly those."
    )


def _through_transformers(folder: Folder, name: str) -> Spec:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder.path, trust_remote_code=False)
    except Exception as error:  # transformers raises every kind.
        raise TokenizerError(
            f"transformers cannot load the tokenizer of {name}: {str(error).strip().partition(chr(10))[0]}\n"
            "Pass its tokenizer.json, SentencePiece model or rank file to --tokenizer."
        ) from None
    vocabularies = ("tokenizer.json", *map(str, loaded.vocab_files_names.values()))
    if not any((folder.path / file).is_file() for file in vocabularies):
        # Given no vocabulary, transformers makes one of a few special tokens.
        raise TokenizerError(
            f"{name} has no tokenizer files.\nPass the model that it was made from to --tokenizer."
        )
    return folder.with_settings(_from_object(loaded))


def _from_object(source: Any) -> Spec:
    backend = getattr(source, "backend_tokenizer", source)
    if not callable(getattr(backend, "to_str", None)):
        raise TokenizerError(
            f"A {type(source).__name__} cannot be used as a tokenizer.\nPass a hub name, a path, a "
            "tokenizers.Tokenizer, or a transformers tokenizer that is backed by one."
        )
    try:
        text = backend.to_str()
    except Exception as error:  # tokenizers raises a bare Exception.
        raise TokenizerError(
            f"This tokenizer has steps written in Python, which cannot be used: {error}"
        ) from None
    spec = from_json(text.encode(), type(source).__name__)
    if backend is source:
        return spec
    named = {key: value for key, value in source.special_tokens_map.items() if isinstance(value, str)}
    return replace(
        spec,
        named={key: value for key, value in named.items() if spec.token_id(value) is not None},
        chat_templates=by_name(source.chat_template),
        max_length=stated_length(source.model_max_length),
    )


def _with_added(spec: Spec, spellings: Sequence[str]) -> Spec:
    if isinstance(spellings, str) or not all(isinstance(each, str) and each for each in spellings):
        raise TokenizerError(f"Added tokens must be a list of texts that are not empty, not {spellings!r}.")
    if not spellings:
        return spec
    known = {token.content: token for token in spec.added}
    new = [replace(known.get(each, Added(0, each)), special=True) for each in spellings]
    return replace(spec, added=add_tokens(spec.model, spec.added, new))


def _with_named(spec: Spec, name: str, named: dict[str, str | None]) -> Spec:
    for key, spelling in named.items():
        if spelling is None:
            continue
        id = spec.token_id(spelling) if isinstance(spelling, str) else None
        if id is None:
            raise TokenizerError(_not_a_token(spec, name, key, str(spelling)))
        moves_bos = key == "bos_token" and spec.adds_bos and id != spec.named_id(key)
        changed = replace(
            spec,
            named=spec.named | {key: spelling},
            added=tuple(replace(token, special=True) if token.id == id else token for token in spec.added),
            post_processor=wrapping([(spelling, id)]) if moves_bos else spec.post_processor,
        )
        if changed.added == spec.added:
            vars(changed)["backends"] = spec.backends  # The command has begun to build them.
        spec = changed
    return spec


def _not_a_token(spec: Spec, name: str, key: str, spelling: str) -> str:
    import difflib

    special = [token.content for token in spec.added if token.special]
    near = difflib.get_close_matches(spelling, special, 3) or special[:5]
    hint = f", such as {' or '.join(map(repr, near))}" if near else ""
    return (
        f"{spelling!r} is not one token of {name}.\nPass --{key.replace('_', '-')} a token that it has{hint}."
    )


def _warn(spec: Spec, *warnings: str) -> Spec:
    return replace(spec, warnings=(*spec.warnings, *warnings))
