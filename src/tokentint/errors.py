"""The errors that a user can cause. The command prints them without a traceback."""

from typing import Any

from tokentint.wording import spell


class TokentintError(Exception):
    """A mistake that the user can mend. The message names the place and the way out.

    Programs should go by `code` and `fields`, since the message may be reworded.

    >>> error = DataError("a.csv, line 3: it has 2 cells.", code="bad_row", source="a.csv")
    >>> error.code, error.fields
    ('bad_row', {'source': 'a.csv'})
    """

    code = "error"
    """The kind of mistake. docs/reference.md lists the codes with their fields."""

    def __init__(self, text: str = "", /, *, code: str | None = None, **fields: Any) -> None:
        super().__init__(text)
        self.code, self.fields = code or self.code, fields

    def __str__(self) -> str:
        return spell(self.args[0])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def within(self, before: str = "", after: str = "") -> "TokentintError":
        """The same error, with more said before or after its message."""
        self.args = (f"{before}{self.args[0]}{after}",)
        return self


class DataError(TokentintError):
    """A source cannot be found or read, or one of its rows cannot be used."""

    code = "data"


class RecipeError(TokentintError):
    """A recipe or chat template is wrong, or does not suit the data."""

    code = "recipe"


class TokenizerError(TokentintError):
    """A tokenizer cannot be loaded, or lacks something that the job needs."""

    code = "tokenizer"


class StoreError(TokentintError):
    """A store is missing, damaged or too new, or cannot be written."""

    code = "store"


class SettingError(TokentintError, ValueError):
    """An argument or flag has a value that cannot work."""

    code = "setting"
