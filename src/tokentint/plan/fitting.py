"""The settings that say how examples are fitted, and what they train."""

import numbers
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tokentint.errors import SettingError

Overflow = Literal["cut", "drop", "error"]
TrainOn = str | Sequence[str] | None


@dataclass(frozen=True)
class Fitting:
    """How a store's examples become the ones to train on.

    >>> Fitting(512, train_on="assistant, tool_call").train_on
    ('assistant', 'tool_call')
    """

    max_length: int | None = None
    overflow: Overflow = "cut"
    """What happens to a longer example. One that no cut can fit is dropped."""
    train_on: TrainOn = None
    """None for what the model generates, `all`, `last` for the last turn, or roles."""
    keep_false: bool = False
    """Keep the chats that are labelled false."""
    beyond_model: bool = False
    """Allow a `max_length` above the one that the tokenizer's model declares."""
    min_kept: float | None = None
    """Drop an example that would keep less than this share of some field."""

    def __post_init__(self) -> None:
        if self.max_length is not None:
            object.__setattr__(self, "max_length", whole_number("max_length", self.max_length, 2))
        if self.min_kept is not None:
            if not isinstance(self.min_kept, numbers.Real) or not 0 <= float(self.min_kept) <= 1:
                raise SettingError(f"min_kept is {self.min_kept!r}, and must be a fraction from 0 to 1.")
            object.__setattr__(self, "min_kept", float(self.min_kept) or None)
        one_of("overflow", self.overflow, ("cut", "drop", "error"))
        if self.train_on is not None:
            if not isinstance(self.train_on, Iterable):
                raise SettingError(f'train_on is {self.train_on!r}, and must be "all", "last" or roles.')
            names = self.train_on.split(",") if isinstance(self.train_on, str) else self.train_on
            roles = tuple(sorted({str(name).strip() for name in names} - {""}))
            if not roles:
                raise SettingError('train_on is empty. Give "all", "last" or roles, or leave it out.')
            object.__setattr__(self, "train_on", roles[0] if roles in (("all",), ("last",)) else roles)

    def check_roles(self, known: Sequence[str]) -> None:
        for role in self.train_on if isinstance(self.train_on, tuple) else ():
            if role not in known:
                raise SettingError(
                    f'There is no role "{role}" to train on. The roles are: {", ".join(known)}.\n'
                    'Name some of those, or give only "all" or "last".'
                )


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    """`value` as a Python int, or an error that names the setting."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise SettingError(f"{name} is {value!r}, and must be a whole number{bound}.")
    return operator.index(value)


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise SettingError(f"{name} is {value!r}, and must be one of: {', '.join(choices)}.")
