"""What a message, or a part of its content, says about being trained."""

import functools
import re
from typing import Any

from tokentint.core.limits import LARGEST_WEIGHT
from tokentint.render.chat.input.conversation import Item, PartedText, RowError
from tokentint.wording import option

_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
_TRAINED_IF_TRUE = ("loss", "loss_mask", "step_loss_mask", "trainable", "train", "training")
FLAG_KEYS = frozenset([*_WEIGHT_KEYS, *_TRAINED_IF_TRUE, "masked"])
"""torchtune's `masked` is the other way round."""

_FLAG_WORD = re.compile(
    r"(?<![a-z])(loss|(un)?train(ed|ing|able)?|mask(ed)?|weights?|learn(able)?|supervised?)(?![a-z])"
    r"|^(label|ignored?)$"
)


def stated_weight(item: Item, where: str) -> float | None:
    """The weight of a message or a part: 0 if it is not to be trained, and None if it does not say.

    >>> [stated_weight(item, "") for item in ({"weight": 0.5}, {"masked": True}, {"train": True}, {"id": 7})]
    [0.5, 0, 1, None]
    """
    stated: set[float] = set()
    for key, flag in item.items():
        if key in _WEIGHT_KEYS:
            if not (flag in (0, 1) or (isinstance(flag, int | float) and 0 <= flag <= LARGEST_WEIGHT)):
                wanted = f"a number from 0 to {LARGEST_WEIGHT:,}"
                raise RowError("bad train flag", f'"{key}" in {where} is {flag!r:.40}, and must be {wanted}.')
            stated.add(float(flag))
        elif key in FLAG_KEYS:
            if flag not in (0, 1):
                message = f'"{key}" in {where} is {flag!r:.40}, and must be 0, 1, true or false.'
                raise RowError("bad train flag", message, ' A fraction goes under "weight".')
            stated.add(int(not flag if key == "masked" else flag))
        elif _looks_like_flag(key) and _could_be_flag(key, flag):
            raise RowError(
                "unknown train flag",
                f'"{key:.40}" in {where} looks like a training flag, and is not understood.',
                f' Write "train": true or false in its place, or remove it, as {option("transform")} can.',
            )
    if not stated:
        return None
    if 0 in stated:
        return 0
    weight, *others = sorted(stated - {1}) or [1]
    if others:
        raise RowError("bad train flag", f"{where} has two weights, {weight} and {others[0]}. Keep one.")
    return weight


def is_part_trained(part: Item, where: str) -> bool:
    """`where` is the part's message."""
    weight = stated_weight(part, f"a part of {where}")
    if weight not in (None, 0, 1):
        raise RowError(
            "bad train flag",
            f"a part of {where} has the weight {weight}, and a part can only have 0 or 1.",
            " Put the weight on its message.",
        )
    return weight != 0


@functools.lru_cache(maxsize=1024)
def _looks_like_flag(key: object) -> bool:
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()
    return key != "train_detail" and _FLAG_WORD.search(words) is not None


def _could_be_flag(key: str, value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() in ("true", "false", "yes", "no", "0", "1")
    # A label is more often a class than a flag.
    return isinstance(value, bool) if key == "label" else value != []


def joined(parts: list[tuple[str, bool]]) -> str:
    """One text from parts, each with whether it is trained."""
    if all(trained for text, trained in parts if text):
        return "".join([text for text, _ in parts])
    return PartedText([(text, "plain" if trained else "untrained") for text, trained in parts if text])


def with_train_detail(content: str, details: Any, where: str) -> str:
    """axolotl's `train_detail`: ranges of characters, ends included. What no range covers is not trained.

    >>> with_train_detail("41. No, 42.", [{"begin_offset": 3, "end_offset": 10, "train": True}], "").parts
    (('41.', 'untrained'), (' No, 42.', 'plain'))
    """
    fault = RowError(
        "bad train flag",
        f'"train_detail" in {where} should be a list of objects with "begin_offset", "end_offset" and '
        f'"train", for ranges that do not overlap and start within its {len(content)} characters.',
    )
    try:
        ranges = sorted((each["begin_offset"], each["end_offset"], each["train"]) for each in details)
    except (KeyError, TypeError):
        raise fault from None
    parts, done = [], 0
    for first, last, trained in ranges:
        if type(first) is not int or type(last) is not int or trained not in (0, 1):
            raise fault
        if not done <= first <= min(last, len(content)):
            raise fault
        parts += [(content[done:first], False), (content[first : last + 1], bool(trained))]
        done = last + 1
    return joined([*parts, (content[done:], False)])


def stretch_of(text: str, start: int, end: int) -> str:
    """`text[start:end]`, with its parts if it has any."""
    if not isinstance(text, PartedText):
        return text[start:end]
    parts = []
    for part, kind in text.parts:
        if inside := part[max(start, 0) : max(end, 0)]:
            parts.append((inside, kind != "untrained"))
        start, end = start - len(part), end - len(part)
    return joined(parts)


def is_all_untrained(texts: list[str]) -> bool:
    """Whether some of these texts have parts, and no part of any is trained."""
    filled = [text for text in texts if text]
    return bool(filled) and all(
        isinstance(text, PartedText) and all(kind == "untrained" for _, kind in text.parts) for text in filled
    )
