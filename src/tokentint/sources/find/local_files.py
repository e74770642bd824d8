"""What every kind of source comes down to."""

from dataclasses import dataclass, field

from tokentint.sources.chunks.raw_file import RemoteFile


@dataclass(frozen=True)
class LocalFiles:
    files: dict[str, str]
    """The local path of each file, by the name that messages give it."""
    warnings: list[str] = field(default_factory=list)
    has_splits: bool = False
    """The files were chosen by split, and not named one by one."""
    remote: dict[str, RemoteFile] = field(default_factory=dict)
    """In place of `files`, where they were left in object storage for a cluster to read."""
