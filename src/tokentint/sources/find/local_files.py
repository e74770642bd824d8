"""What every kind of source comes down to."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LocalFiles:
    files: dict[str, str]
    """The local path of each file, by the name that messages give it."""
    warnings: list[str] = field(default_factory=list)
    has_splits: bool = False
    """The files were chosen by split, and not named one by one."""
