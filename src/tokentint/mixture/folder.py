"""A mixture's folder. docs/mixtures.md describes the format.

Replacing the manifest publishes a mixture. Until then the one before stays whole: its lists are named after
their content, and the builds of its stores are leased.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import xxhash

from tokentint.config.mixture_file import is_source_name
from tokentint.errors import StoreError
from tokentint.store import writing
from tokentint.store.checking import damage
from tokentint.store.format import disk
from tokentint.store.format.manifest import (
    BUILDS,
    MANIFEST,
    MARKER,
    Manifest,
    build_folder,
    check_seal,
    decode_manifest,
    encode_manifest,
    read_manifest,
)
from tokentint.wording import option

FORMAT = 1
MIXTURE_MARKER = ".tokentint-mixture"
"""Claims a folder before its first manifest exists."""
SOURCES = "sources"
LISTS = "lists"
ENTRIES = (MANIFEST, MIXTURE_MARKER, f"{MIXTURE_MARKER}.lock", SOURCES, LISTS)

_KIND = "tokentint mixture"
_MEND = "Run the same tokentint mix command again to mend it."

# These become paths, and a manifest may come from anywhere.
_ListName = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\.[a-z]+\Z")]


class SourceEntry(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    store: _ListName
    """A copy of its store's manifest. The store itself may be ahead, while the mixture is being rebuilt."""
    removals: _ListName
    prompts: _ListName | None
    """A digest of the prompt of each record that cleaning kept, if some source is split."""
    validation: _ListName
    """The records that are held out."""
    weight: float | None
    loss_weight: float
    warnings: list[str]

    def __post_init__(self) -> None:
        if not is_source_name(self.name):
            raise ValueError(f"{self.name!r} is no name for a source")

    @property
    def lists(self) -> list[str]:
        return [name for name in (self.store, self.removals, self.prompts, self.validation) if name]


class MixtureManifest(msgspec.Struct, frozen=True, kw_only=True):
    kind: str = _KIND
    format: int = FORMAT
    cleaning_key: str
    """Covers all that decides the removals: the stores, the rules and the test sets' content."""
    by: Literal["examples", "tokens"]
    size: int | None
    cap: int | None
    temperature: float | None
    seed: int
    sources: list[SourceEntry]


class _MixtureStamp(msgspec.Struct):
    kind: str
    format: int


def store_folder(folder: Path, name: str) -> Path:
    """In lower case, so that a change of case means the same on every file system."""
    return folder / SOURCES / name.lower()


def is_mixture(folder: Path) -> bool:
    """A copy may have lost the marker, as hidden files often are."""
    if os.path.exists(folder / MIXTURE_MARKER):
        return True
    try:
        with (folder / MANIFEST).open("rb") as file:
            return file.read(64).startswith(b'{"kind":"%s"' % _KIND.encode())
    except (OSError, ValueError):
        return False


def read_mixture_manifest(folder: Path) -> MixtureManifest:
    try:
        data = (folder / MANIFEST).read_bytes()
    except FileNotFoundError:
        raise StoreError(
            f"{folder} is unfinished: the run that builds it stopped, or is still going.\n"
            "Run the same tokentint mix command again: it continues from the finished shards.",
            code="store_unfinished",
            path=str(folder),
        ) from None
    except OSError as error:
        message = f"Cannot read {folder}: {error.strerror}."
        raise StoreError(message, code="store_unreadable", path=str(folder)) from None
    try:
        if (version := msgspec.json.decode(data, type=_MixtureStamp).format) > FORMAT:
            raise StoreError(
                f"{folder} is a mixture of format {version}, and this tokentint knows formats up to "
                f"{FORMAT}.\nUpgrade tokentint, or build the mixture again in another folder.",
                code="store_too_new",
                path=str(folder),
            )
        check_seal(data)
        return msgspec.json.decode(data, type=MixtureManifest)
    except (msgspec.DecodeError, ValueError) as error:
        raise damaged_mixture(folder, {MANIFEST: str(error)}) from None


def damaged_mixture(folder: Path, problems: dict[str, str]) -> StoreError:
    listed = "".join(f"  {name}: {problem}\n" for name, problem in problems.items())
    return StoreError(f"{folder} is damaged:\n{listed}{_MEND}", code="store_damaged", path=str(folder))


def read_list(folder: Path, name: str) -> bytes:
    try:
        data = (folder / LISTS / name).read_bytes()
    except OSError as error:
        problem = "it is missing" if isinstance(error, FileNotFoundError) else str(error.strerror)
    else:
        if name.startswith(xxhash.xxh3_128_hexdigest(data)):
            return data
        problem = "its content does not match its checksum"
    error_for_list = damaged_mixture(folder, {f"{LISTS}/{name}": problem})
    error_for_list.fields["problem"] = problem
    raise error_for_list


def write_list(folder: Path, kind: str, data: bytes) -> str:
    """Gives the file's name, which is its checksum and its kind."""
    name = f"{xxhash.xxh3_128_hexdigest(data)}.{kind}"
    try:
        read_list(folder, name)
    except StoreError:
        (folder / LISTS).mkdir(exist_ok=True)
        disk.write_atomically(folder / LISTS / name, [data])
    return name


def store_manifest(folder: Path, source: SourceEntry) -> Manifest:
    return decode_manifest(read_list(folder, source.store), store_folder(folder, source.name))


@contextlib.contextmanager
def claim_mixture(folder: Path, on_wait: Callable[[], None]) -> Iterator[MixtureManifest | None]:
    """Be the only writer of a mixture. Gives the manifest that it has, if that is whole."""
    with contextlib.ExitStack() as stack:
        with writing.explained(folder):
            refuse_foreign_folder(folder)
            _published(folder)  # It refuses a newer format before anything is touched.
            folder.mkdir(parents=True, exist_ok=True)
            (folder / MIXTURE_MARKER).touch()
            lock = writing.take_lock(folder / f"{MIXTURE_MARKER}.lock", on_wait)
        stack.callback(lock.release)
        yield _published(folder)


def refuse_foreign_folder(folder: Path) -> None:
    if not os.path.lexists(folder) or (folder.is_dir() and (not os.listdir(folder) or is_mixture(folder))):
        return
    state = "holds files and is not a tokentint mixture" if folder.is_dir() else "is a file"
    raise StoreError(
        f"{folder} {state}, so it was left as it is.\nGive {option('out')} a new or empty folder.",
        code="not_a_mixture",
        path=str(folder),
    )


def _published(folder: Path) -> MixtureManifest | None:
    try:
        return read_mixture_manifest(folder)
    except StoreError as error:
        if error.code == "store_too_new":
            raise
        return None


def lease_builds(folder: Path, manifest: MixtureManifest | None) -> list[disk.Lease]:
    """While these live, preparing a source again leaves the build that the published mixture reads."""
    leases = []
    for source in manifest.sources if manifest else ():
        with contextlib.suppress(StoreError, OSError):
            key = store_manifest(folder, source).key
            leases.append(disk.Lease(build_folder(store_folder(folder, source.name), key)))
    return leases


def copy_store(folder: Path, old_name: str, new_name: str) -> None:
    """For a source that was renamed. A store's files are never changed in place, so links will do."""

    def link(original: str, copy: str) -> None:
        disk.link(Path(original), Path(copy))

    store = store_folder(folder, new_name)
    store.mkdir()
    (store / MARKER).touch()  # Should the copy stop halfway, `prepare` mends it.
    original = store_folder(folder, old_name)
    shutil.copytree(original, store, symlinks=True, copy_function=link, dirs_exist_ok=True)


def publish_mixture(folder: Path, manifest: MixtureManifest) -> None:
    disk.sync(folder / LISTS)
    disk.sync(folder / SOURCES)
    disk.write_atomically(folder / MANIFEST, [encode_manifest(manifest)])
    disk.sync(folder)


def remove_leftovers(folder: Path, manifest: MixtureManifest) -> None:
    """Remove what the manifest does not name. A build that is being read stays until a later run."""
    named = {name for source in manifest.sources for name in source.lists}
    for path in [*(folder / LISTS).iterdir(), *folder.glob(f"{MANIFEST}.*{disk.PARTIAL}")]:
        if path.name not in named and re.match(rf"([0-9a-f]{{32}}|{MANIFEST})\.", path.name):
            path.unlink(missing_ok=True)
    current = {store_folder(folder, source.name): source for source in manifest.sources}
    for store in (folder / SOURCES).iterdir():
        builds = list(store.glob(f"{BUILDS}/*"))
        if store in current and len(builds) > 1:
            with writing.claim(store):
                writing.publish(store, store_manifest(folder, current[store]))
        elif store not in current and not store.is_symlink() and _is_store(store):
            for build in builds:
                disk.remove_unless_leased(build)
            if not any(build.exists() for build in builds):
                shutil.rmtree(store, ignore_errors=True)


def _is_store(path: Path) -> bool:
    return os.path.exists(path / MARKER) or (os.path.exists(path / MANIFEST) and (path / BUILDS).is_dir())


def verify_mixture(folder: Path) -> list[Manifest]:
    """The manifest of each source's store, or a `StoreError` that lists every damaged file."""
    problems, manifests = {}, []
    for source in read_mixture_manifest(folder).sources:
        store = store_folder(folder, source.name)
        for name in source.lists:
            try:
                read_list(folder, name)
            except StoreError as error:
                problems[f"{LISTS}/{name}"] = error.fields["problem"]
        try:
            read_manifest(store)
        except StoreError:
            problems[(store / MANIFEST).relative_to(folder).as_posix()] = "it is missing or damaged"
        if f"{LISTS}/{source.store}" not in problems:
            manifests.append(store_manifest(folder, source))
            build = build_folder(store, manifests[-1].key).relative_to(folder).as_posix()
            problems |= {f"{build}/{name}": problem for name, problem in damage(store, manifests[-1]).items()}
    if problems:
        raise damaged_mixture(folder, problems)
    return manifests
