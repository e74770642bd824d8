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

    def __init__(self, *args: Any, code: str | None = None, **fields: Any) -> None:
        super().__init__(*args)
        self.code, self.fields = code or self.code, fields
        if len(args) == 1 and isinstance(args[0], str):
            self._reword(args[0])

    def __str__(self) -> str:
        return spell(marked_text(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """A field may hold whatever the user gave. If that cannot be pickled, its `repr` stands in."""
        fields = {name: _picklable(value) for name, value in vars(self).get("fields", {}).items()}
        return type(self), self.args, vars(self) | {"fields": fields}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def within(self, before: str = "", after: str = "") -> "TokentintError":
        """The same error, with more said before or after its message."""
        self._reword(f"{before}{marked_text(self)}{after}")
        return self

    def _reword(self, marked: str) -> None:
        self._marked, self.args = marked, (spell(marked),)
        self._args_as_made = self.args


def marked_text(error: TokentintError) -> str:
    """The message with a mark for each setting, for building another. `args` has the marks spelt out."""
    if error.args == getattr(error, "_args_as_made", None):
        return error._marked
    return Exception.__str__(error)


def _picklable(value: Any) -> Any:
    import pickle

    try:
        pickle.dumps(value)
    except Exception:
        return repr(value)
    return value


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
