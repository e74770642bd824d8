"""What the names of files and folders say: the format, and the split."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from tokentint.sources.explaining import listed, no_such, quoted
from tokentint.wording import option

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
_PUSHED_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_USUAL_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join([*_USUAL, *_ALIASES])})(?![a-z])")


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


def without_suffix(path: str) -> str:
    return re.sub(r"\.\w+$", "", _COMPRESSED.sub("", path))


def split_of(path: str, asked: str | None = None) -> str | None:
    """The split that the nearest folder's name gives, or else the file's.

    >>> [split_of(p) for p in ("a/dev.csv", "test/train.json", "train_sft-00000-of-00002.csv", "latest.csv")]
    ['dev', 'test', 'train_sft', None]
    """
    *folders, name = path.lower().split("/")
    for part in (*reversed(folders), name):
        words = _USUAL_WORD.findall(part)
        shard = _SHARD.match(part)
        if shard and any(_canonical(word) in _USUAL for word in shard[1].split("_")):
            return shard[1]
        if asked and re.search(rf"(?<![a-z]){re.escape(asked.lower())}(?![a-z])", part):
            return asked.lower()
        if words:
            return str(next((word for word in words if same_split(word, asked)), words[-1]))
    return None


def is_held_out(name: str) -> bool:
    """Whether a name has a word such as `test` or `dev`."""
    return any(_canonical(word) != "train" for word in _USUAL_WORD.findall(name.lower()))


def splits_by_name(paths: Sequence[str], asked: str | None) -> dict[str, list[str]]:
    """The files of each split. A file may be in none.

    As in `datasets`, shards in `data/` come first, then folders' names, then files' names. `datasets` stops
    at the first of these that names any split. Here a later one may still give a split that is missing.

    >>> splits_by_name(["train/unit_test.csv", "train.csv", "test.csv"], None)
    {'train': ['train/unit_test.csv'], 'test': ['test.csv']}
    """
    shards: dict[str, list[str]] = {}
    by_folder: dict[str, list[str]] = {}
    by_file: dict[str, list[str]] = {}
    unnamed = []
    folders_decide = _folders_are_splits(paths)
    is_unusual = asked is not None and _canonical(asked) not in _USUAL
    for path in paths:
        folder, name = posixpath.split(path)
        of_folder, of_file = split_of(f"{folder}/", asked), split_of(name, asked)
        if shard := _PUSHED_SHARD.fullmatch(path):
            shards.setdefault(shard[1], []).append(path)
        elif of_file and not (of_folder and folders_decide):
            by_file.setdefault(_canonical(of_file), []).append(path)
        elif of_file and is_unusual and same_split(of_file, asked):
            by_folder.setdefault(of_file, []).append(path)
        elif of_folder:
            (by_folder if folders_decide else by_file).setdefault(_canonical(of_folder), []).append(path)
        else:
            unnamed.append(path)
    splits = dict(shards)
    has_training_shards = not all(map(is_held_out, shards))
    for split, files in (*by_folder.items(), *by_file.items()):
        is_taken = any(same_split(other, split) for other in splits)
        if not is_taken and not (split == "train" and has_training_shards):
            splits[split] = files
    if unnamed and all(map(is_held_out, splits)):
        splits["train"] = unnamed
    # Shards called `part` or the like are the training split to one who asks for that.
    plain = [split for split in shards if not split_of(split)]
    if len(plain) == 1 and same_split("train", asked or "train"):
        others = [split for split in shards if split not in plain]
        if all(map(is_held_out, others)):
            splits["train"] = splits.pop(plain[0])
    return splits


def _folders_are_splits(paths: Sequence[str]) -> bool:
    """False where one folder only holds the splits, whatever its own name says.

    >>> _folders_are_splits(["training_data/chat_train.csv", "training_data/chat_test.csv"])
    False
    >>> _folders_are_splits(["train/chat.csv", "train/unit_test_generation.csv"])
    True
    """
    named = {path: _canonical(split) for path in paths if (split := split_of(f"{posixpath.dirname(path)}/"))}
    kinds = set(named.values())
    if len(kinds) != 1 or (kinds != {"train"} and len(named) < len(paths)):
        return True
    splits_by_stem: dict[str, set[str]] = {}
    for path in named:
        *folders, stem = without_suffix(path).lower().split("/")
        if of_file := split_of(stem):
            is_plainly_held_out = _USUAL_WORD.fullmatch(stem) and is_held_out(stem)
            if is_plainly_held_out and kinds == {"train"} and "train" not in folders:
                return False
            rest = re.sub(r"\d+", "", _USUAL_WORD.sub("", stem))
            splits_by_stem.setdefault(rest, set()).add(_canonical(of_file))
    return all(len(splits) == 1 for splits in splits_by_stem.values())


def choose_split(names: Sequence[str], asked: str | None, where: str) -> tuple[str, list[str]]:
    """One of `names`, and a warning if that was a guess."""
    wanted = asked or "train"
    matches = [wanted] if wanted in names else [name for name in names if same_split(name, wanted)]
    if not matches and asked is None and len(names) == 1:
        return names[0], []
    if not matches:
        raise no_such("split", "split", where, wanted, names)
    others = [name for name in names if name != matches[0]]
    choice = f"took the split {quoted(matches[0])}, and not {listed(others)}"
    warning = f"{where}: {choice}. Pass {option('split')} for another."
    return matches[0], [warning] if others and asked is None else []
