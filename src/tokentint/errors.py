"""The errors that a user can cause. The command prints them without a traceback."""


class TokentintError(Exception):
    """A mistake that the user can mend. The message names the place and the way out."""


class DataError(TokentintError):
    """A source cannot be found or read, or one of its rows cannot be used."""


class RecipeError(TokentintError):
    """A recipe or chat template is wrong, or does not suit the data."""


class TokenizerError(TokentintError):
    """A tokenizer cannot be loaded, or lacks something that the job needs."""


class StoreError(TokentintError):
    """A store is missing, damaged or too new, or cannot be written."""


class SettingError(TokentintError, ValueError):
    """An argument or flag has a value that cannot work."""
