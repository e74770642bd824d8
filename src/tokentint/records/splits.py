"""Which of a folder's files are data, and which of those belong to a configuration and a split."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from tokentint.errors import DataError
from tokentint.records.columns import listed, quoted
from tokentint.records.options import ReadOptions

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonlines", ".jl")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_SUFFIXES = (
    *JSON_SUFFIXES,
    *TABLE_SUFFIXES,
    *(".parquet", ".pq", ".arrow", ".feather", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
)
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_ALIASES = {"training": "train", "valid": "validation", "val": "validation", "dev": "validation"}
_ALIASES |= {"testing": "test", "eval": "test", "evaluation": "test"}
_USUAL = ("train", "validation", "test", "unsupervised")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_HOUSEKEEPING = re.compile(
    r"(?i)(readme|licen[cs]e|notice|citation)(\.(md|txt|cff|rst))?|cache-\w+\.arrow|~\$.*"
    r"|(dataset_infos?|dataset_dict|state)\.json"
)
_SETTINGS = re.compile(r"(\w+_)?config\.json|tokenizer\.json|special_tokens_map\.json|requirements\.txt")


def data_suffix(name: str) -> str:
    """The suffix that says a file's format, or nothing.

    >>> data_suffix("Train.JSONL.gz"), data_suffix("notes.md")
    ('.jsonl', '')
    """
    suffix = PurePosixPath(_COMPRESSED.sub("", name.lower())).suffix
    return suffix if suffix in _SUFFIXES else ""


def same_split(name: str, asked: str | None) -> bool:
    """Whether two names mean one split, as `dev` and `validation` do."""
    return asked is not None and _canonical(name) == _canonical(asked)


def _canonical(name: str) -> str:
    return _ALIASES.get(name.lower(), name.lower())


def split_of(path: str, asked: str | None = None) -> str | None:
    """The split that a file's name gives, or else its nearest folder's.

    >>> [split_of(p) for p in ("a/dev.csv", "test/1.json", "train_sft-00000-of-00002.parquet", "latest.csv")]
    ['dev', 'test', 'train_sft', None]
    """
    for part in reversed(path.lower().split("/")):
        shard = _SHARD.match(part)
        if shard and any(_canonical(word) in _USUAL for word in shard[1].split("_")):
            return shard[1]
        if asked and re.search(rf"(?<![a-z]){re.escape(asked.lower())}(?![a-z])", part):
            return asked.lower()
        if words := [word for word in re.findall("[a-z]+", part) if _canonical(word) in _USUAL]:
            return str(words[-1])
    return None


def choose_split(names: Sequence[str], asked: str | None, where: str) -> tuple[str, list[str]]:
    """One of `names`, and a warning if that was a guess."""
    wanted = asked or "train"
    found = [name for name in names if name == wanted] or [name for name in names if same_split(name, wanted)]
    if not found and asked is None and len(names) == 1:
        return names[0], []
    if not found:
        raise DataError(f"{where} has no split {quoted(wanted)}.\nPass --split with one of {listed(names)}.")
    others = [name for name in names if name != found[0]]
    warning = (
        f"{where}: took the split {quoted(found[0])}, and not {listed(others)}. Pass --split for another."
    )
    return found[0], [warning] if others and asked is None else []


def choose_files(
    paths: Sequence[str], card: Any, options: ReadOptions, where: str
) -> tuple[list[str], list[str]]:
    """The files to read, in order, and warnings. `paths` are relative; `card` is the README's YAML."""
    paths = sorted(path for path in paths if not _is_housekeeping(path))
    configs = card.get("configs") if isinstance(card, dict) else None
    if isinstance(configs, list) and (configs := [each for each in configs if isinstance(each, dict)]):
        config = _choose_config(configs, options.config, where)
        if folder := str(config.get("data_dir") or "").strip("/"):
            paths = [path for path in paths if path.startswith(f"{folder}/")]
        if config.get("data_files"):
            return _declared_files(paths, config["data_files"], folder, options.split, where)
    elif options.config not in (None, "default"):
        folders = sorted({path.split("/")[0] for path in paths if "/" in path and data_suffix(path)})
        if options.config not in folders:
            way_out = f"Pass --config with one of {listed(folders)}." if folders else "Leave out --config."
            raise DataError(f"{where} has no configuration {quoted(options.config)}.\n{way_out}")
        paths = [path for path in paths if path.startswith(f"{options.config}/")]
    return _named_files(paths, options.split, where)


def _is_housekeeping(path: str) -> bool:
    parts = path.split("/")
    hidden = any(part.startswith((".", "__")) for part in parts)
    return hidden or parts[-1] == "_SUCCESS" or bool(_HOUSEKEEPING.fullmatch(parts[-1]))


def _choose_config(configs: list[dict[str, Any]], asked: str | None, where: str) -> dict[str, Any]:
    named = {str(config.get("config_name", "default")): config for config in configs}
    if asked is None:
        defaults = [config for name, config in named.items() if config.get("default") or name == "default"]
        if defaults or len(named) == 1:
            return (defaults or configs)[0]
    elif asked in named:
        return named[asked]
    fault = "several configurations" if asked is None else f"no configuration {quoted(asked)}"
    raise DataError(f"{where} has {fault}.\nPass --config with one of {listed(named, 40)}.")


def _declared_files(
    paths: list[str], declared: Any, folder: str, asked: str | None, where: str
) -> tuple[list[str], list[str]]:
    patterns: dict[str, list[Any]] = {}
    if isinstance(declared, dict):
        declared = [{"split": split, "path": path} for split, path in declared.items()]
    for entry in declared if isinstance(declared, list) else [declared]:
        split, path = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else (None, entry)
        patterns.setdefault(str(split or "train"), []).extend(path if isinstance(path, list) else [path])
    split, warnings = choose_split(list(patterns), asked, where)
    files = []
    for pattern in patterns[split]:
        matches = _glob(str(PurePosixPath(folder, str(pattern))))
        if not (found := [path for path in paths if matches.fullmatch(path)]):
            raise DataError(f"{where} has no file {quoted(pattern)}, which its README.md lists for {split}.")
        files += found
    return list(dict.fromkeys(files)), warnings


def _glob(pattern: str) -> re.Pattern[str]:
    signs = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces = re.split(r"(\*\*/?|\*|\?|\[(?:\w|0-9|a-z|A-Z)+\])", pattern)
    return re.compile("".join(signs.get(p, p) if at % 2 else re.escape(p) for at, p in enumerate(pieces)))


def _named_files(paths: list[str], asked: str | None, where: str) -> tuple[list[str], list[str]]:
    data = [path for path in paths if data_suffix(path) and not _SETTINGS.fullmatch(path.split("/")[-1])]
    # Beside other data, a .txt file is more often a note than records.
    data = [path for path in data if data_suffix(path) != ".txt"] or data
    if not data:
        holds = f" It holds {listed(paths, 5)}." if paths else ""
        raise DataError(
            f"{where} has no data files.{holds}\nA folder is read by suffix: .jsonl, .json, .csv, .tsv, "
            ".parquet, .arrow or .xlsx. Name other files one by one."
        )
    splits: dict[str | None, list[str]] = {}
    for path in data:
        split = split_of(path, asked)
        splits.setdefault(split and _canonical(split), []).append(path)
    if "train" not in splits and None in splits:
        splits["train"] = splits.pop(None)
    unnamed = splits.pop(None, [])
    split, warnings = choose_split(sorted(map(str, splits)), asked, where)
    if unnamed:
        warnings.append(f"{where}: left out {listed(unnamed, 5)}, whose names give no split.")
    if others := sorted(set(paths) - set(data)):
        warnings.append(f"{where}: left out {listed(others, 5)}, as not data.")
    stems = [re.sub(r"\.\w+$", "", _COMPRESSED.sub("", path)) for path in splits[split]]
    if len(set(stems)) < len(stems):
        warnings.append(f"{where}: files that differ only in their suffix were all read, and may be copies.")
    return splits[split], warnings
