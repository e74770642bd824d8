"""Settings of a loader that would train something else than the user expects."""

import importlib.util

from tokentint.batch.collating import Collator
from tokentint.batch.unpadded import read_columns
from tokentint.core.columns import LABEL, declared
from tokentint.errors import SettingError
from tokentint.plan import Pool
from tokentint.wording import option

_WHY_NOT_PACKED = {
    "classify": "each example has a label of its own",
    "prompt": "each prompt is continued in a row of its own",
}


def check_collator(collator: Collator, pool: Pool) -> None:
    if collator.tensors == "pt" and importlib.util.find_spec("torch") is None:
        raise SettingError('tensors="pt" needs torch. Install it with: pip install torch')
    infos = [store.tokenizer_info for store in pool.mix.stores.values()]
    if any(collator.ignore_index in (info.eos_id, *info.stop_ids) for info in infos):
        raise SettingError(
            f"The ignore index {collator.ignore_index} is also a stop token, so the model would never learn "
            "to stop.\nKeep the ignore index at -100, or prepare with a padding token of its own."
        )
    classes = 2 if collator.layout.label == "boolean" else len(collator.layout.label_names)
    if collator.carries(LABEL) and 0 <= collator.ignore_index < classes:
        raise SettingError(
            f"The ignore index {collator.ignore_index} is also a class, so rows without a label would get "
            "that class.\nKeep the ignore index at -100."
        )
    if collator.pack_width is not None:
        _check_packing(collator, pool, collator.pack_width)
    elif collator.settings.share_prefixes:
        raise SettingError(
            f"share_prefixes shares within packed rows. Pass pack=True and {option('max_length')} too."
        )
    if collator.encoder_eos is not None:
        _check_encoder_decoder(collator, pool)


def _check_packing(collator: Collator, pool: Pool, width: int) -> None:
    layout = collator.layout
    values = read_columns(pool, []).values
    names = [key for key in values if not isinstance(values[key], list) and collator.carries(declared(key))]
    why = _WHY_NOT_PACKED.get(layout.task)
    if why is None and len(layout.views) > 1 and not collator.packs_pairs:
        why = "each example has several views"
    if why is None and names:
        why = f"a packed row has no place for each example's {' and '.join(names)}"
    if why is not None:
        raise SettingError(
            f"These examples cannot be packed: {why}.\nUse group_by_length or max_tokens to save padding.",
            code="cannot_pack",
        )
    if collator.padding_side == "left" or collator.settings.sort or collator.encoder_eos is not None:
        raise SettingError("pack does not go with left padding, sort or encoder_decoder. Leave one out.")
    if width % collator.pad_to_multiple_of:
        raise SettingError(
            f"Packed rows are {option('max_length')} ({width:,}) wide, which is no multiple of "
            f"{collator.pad_to_multiple_of}. Choose a {option('max_length')} that is."
        )


def _check_encoder_decoder(collator: Collator, pool: Pool) -> None:
    layout, train_on = collator.layout, pool.fitting.train_on
    if any(fitted.layout.task not in ("generate", "prompt") for fitted in pool.fits) or len(layout.views) > 1:
        raise SettingError(
            "encoder_decoder needs examples that are one prompt and one answer.\n"
            "Prepare with a recipe such as flan, alpaca or completion."
        )
    if collator.settings.shift:
        raise SettingError("An encoder-decoder model shifts its own labels. Leave out shift.")
    if train_on not in (None, "last"):
        raise SettingError(
            "With encoder_decoder the decoder learns the answer and the encoder reads the rest.\n"
            f"Leave out {option('train_on')}."
        )
    if "assistant" in layout.roles and layout.task == "generate" and train_on != "last":
        raise SettingError(
            f"A decoder learns one answer, and a chat can have several. Pass {option('train_on', 'last')}."
        )
