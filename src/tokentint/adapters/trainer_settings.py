"""Sorting and checking a trainer's arguments before it starts, and naming the data set that is at fault."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tokentint.config.declaring import Settings
from tokentint.errors import SettingError, TokentintError
from tokentint.plan import Mix
from tokentint.store import Store
from tokentint.wording import warn


def is_prepared(data: object) -> bool:
    return isinstance(data, Store | Mix)


def take_settings(options: dict[str, Any], *groups: type[Settings]) -> dict[str, Any]:
    """Moves a loader's settings out of a trainer's keywords."""
    return {name: options.pop(name) for group in groups for name in group.declared() if name in options}


def first_prepared(options: dict[str, Any]) -> Store | Mix:
    """The data that a trainer is made for. All of it must be prepared, with one tokenizer."""
    evaluation = options.get("eval_dataset")
    evaluation_sets = evaluation.values() if isinstance(evaluation, dict) else [evaluation]
    sets = [options.get("train_dataset"), *evaluation_sets]
    given: list[Store | Mix] = [data for data in sets if data is not None]
    if not given or not all(map(is_prepared, given)):
        fault = "This trainer needs a store or a mix as train_dataset and as each eval_dataset."
        raise SettingError(f"{fault}\nPass what tokentint.prepare, tokentint.open or tokentint.mix gives.")
    if len({data.tokenizer_info.fingerprint for data in given}) > 1:
        raise SettingError(
            "The training and evaluation data have different tokenizers, so their ids do not match.\n"
            "Prepare them with the same tokenizer and added tokens.",
            code="different_tokenizers",
        )
    if options.get("data_collator") is not None:
        fault = "A store's batches come with their labels and padding, which a data_collator would replace."
        raise SettingError(f"{fault}\nLeave it out.")
    return given[0]


def check_vocabulary(model: Any, data: Store | Mix) -> None:
    try:
        rows = model.get_input_embeddings().num_embeddings
    except (AttributeError, NotImplementedError):  # Not every model says where its embedding is.
        return
    if rows < (size := data.tokenizer_info.vocab_size):
        warn(
            f"The data's tokenizer has {size:,} tokens, and the model embeds {rows:,}. If the recipe added "
            f"some, call model.resize_token_embeddings({size}) first.",
            stacklevel=4,
        )


def from_strategy(args: Any) -> dict[str, Any]:
    """The loader's settings for the sampling strategy in the training arguments."""
    known = {"random": {}, "sequential": {"shuffle": False}, "group_by_length": {"group_by_length": True}}
    strategy = getattr(args, "train_sampling_strategy", "random")
    if strategy not in known:
        raise SettingError(
            f"train_sampling_strategy is {strategy!r}, and with a store must be one of: {', '.join(known)}."
        )
    return known[strategy]


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Otherwise "No example is left" reads as if it were about the training data."""
    try:
        yield
    except TokentintError as error:
        raise error.within(f"{name}: ") from None


def evaluation_name(key: Any = None) -> str:
    """
    >>> evaluation_name(), evaluation_name("maths")
    ('The evaluation set (eval_dataset)', "The evaluation set 'maths' (in eval_dataset)")
    """
    if key is None:
        return "The evaluation set (eval_dataset)"
    return f"The evaluation set {key!r} (in eval_dataset)"
