"""TRL's `SFTTrainer` and `DPOTrainer`, with a store or a mix as `train_dataset` and `eval_dataset`."""

import copy
from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
import trl

from tokentint.adapters import trainer_settings
from tokentint.adapters.checkpoint_settings import SavesStopTokens, saved_tokenizer
from tokentint.adapters.losses.unweighted import refuse_weights
from tokentint.adapters.model_inputs import backbone, takes_colors
from tokentint.adapters.trainer_mixin import StoreTraining
from tokentint.batch import Collator
from tokentint.batch.collating import Batch
from tokentint.batch.unpadded import IGNORE
from tokentint.config.batching import Fitting
from tokentint.errors import SettingError
from tokentint.exports.arrow_tables import schema_of, table_of
from tokentint.plan import Mix, Pool, describe
from tokentint.store import Store
from tokentint.wording import option, warn

__all__ = ["DPOTrainer", "SFTTrainer"]

_NOT_FOR_STORES = {
    "padding_free": "Set packing=True, which wastes as little.",
    "chat_template_path": f"Give the template to tokentint.prepare as {option('chat_template')}.",
    "eos_token": f"Give it to tokentint.prepare as {option('eos_token')} or in {option('stop_tokens')}.",
}


class SFTTrainer(StoreTraining, trl.SFTTrainer):
    """`trl.SFTTrainer`, which takes the same settings as this package's `Trainer`.

    The configuration's `max_length`, `packing`, `pad_to_multiple_of` and `completion_only_loss` are carried
    out by the loader: a longer example is fitted and counted, where TRL would cut off its end.

        args = trl.SFTConfig("run", max_length=1024, packing=True)
        SFTTrainer(model, args, train_dataset=store).train()
    """

    def __init__(self, model: Any, args: Any = None, **options: Any) -> None:
        args = _checked_copy(args, trl.SFTConfig)
        if options.get("formatting_func") is not None:
            raise SettingError("A store is already tokenized, so formatting_func cannot apply. Use a recipe.")
        if args.packing and args.packing_strategy != "bfd":
            fault = f"packing_strategy={args.packing_strategy!r} splits examples, and a store's never are."
            raise SettingError(f"{fault}\nLeave it out.")
        implied = {"max_length": args.max_length, "pack": bool(args.packing)}
        if isinstance(args.pad_to_multiple_of, int):
            implied["pad_to_multiple_of"] = args.pad_to_multiple_of
        if args.completion_only_loss is False and not args.assistant_only_loss:
            implied["train_on"] = "all"
        args.packing = args.eval_packing = args.assistant_only_loss = False
        args.dataset_kwargs = {"skip_prepare_dataset": True}
        super().__init__(model, args, **implied | options)
        if takes_colors(self._bare_model()) and not takes_colors(backbone(self._bare_model())):
            raise SettingError(
                "TRL calls the model's backbone directly, so the forward that takes colors would never run.\n"
                "Use tokentint.adapters.transformers.Trainer, or take colors in the backbone's forward."
            )

    def _before_start(self, options: dict[str, Any]) -> dict[str, Any]:
        """TRL insists on a `datasets.Dataset`, and reads only its column names."""
        names = datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[IGNORE]]})
        evaluation = None if options.get("eval_dataset") is None else names
        return options | {"train_dataset": names, "eval_dataset": evaluation, "data_collator": _never_called}


def _never_called(_: object) -> None:
    raise SettingError("This trainer makes its own batches. Take them from get_train_dataloader().")


class DPOTrainer(SavesStopTokens, trl.DPOTrainer):
    """`trl.DPOTrainer` on a store of the `preference` recipe.

    Also takes `max_length` (by default the configuration's), `overflow`, `train_on` and `beyond_model`.

        pairs = tokentint.prepare("pairs.jsonl", tokenizer, recipe="preference")
        DPOTrainer(model, reference_model, trl.DPOConfig("run"), train_dataset=pairs).train()
    """

    def __init__(self, model: Any, ref_model: Any = None, args: Any = None, **options: Any) -> None:
        args = _checked_copy(args, trl.DPOConfig)
        settings = trainer_settings.take_settings(options, Fitting)
        self._fitting = Fitting(**{"max_length": args.max_length} | settings)
        data = trainer_settings.first_prepared(options)
        if options.get("processing_class") is None:
            options["processing_class"] = saved_tokenizer(data)
        self._seed = args.seed if args.data_seed is None else args.data_seed
        evaluation = options.get("eval_dataset")
        options["train_dataset"] = self._pairs(options.get("train_dataset"))
        if isinstance(evaluation, dict):
            options["eval_dataset"] = {
                name: self._evaluation_pairs(part, name) for name, part in evaluation.items()
            }
        elif evaluation is not None:
            options["eval_dataset"] = self._evaluation_pairs(evaluation)

        info, multiple = data.tokenizer_info, args.pad_to_multiple_of
        pad_id = next(id_ for id_ in (info.pad_id, info.eos_id, 0) if id_ is not None)
        multiple = multiple if isinstance(multiple, int) else 1
        collate = Collator(data.layout, pad_id, pad_to_multiple_of=multiple, tensors="pt")
        args.remove_unused_columns = False
        options["data_collator"] = partial(_collate_pairs, collate)
        super().__init__(model=model, ref_model=ref_model, args=args, **options)
        trainer_settings.check_vocabulary(self.model, data)
        self._stop_where_trained(data)

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        """TRL's own tokenizes text, and it has no public way in for ids."""
        return self._pairs(dataset) if trainer_settings.is_prepared(dataset) else dataset

    def _evaluation_pairs(self, data: Store | Mix, key: str | None = None) -> Any:
        with trainer_settings.naming(trainer_settings.evaluation_name(key)):
            return self._pairs(data)

    def _pairs(self, data: Store | Mix | None) -> Any:
        if data is None or data.layout.task != "preference":
            fault = "DPOTrainer needs pairs of a chosen and a rejected answer to train on."
            raise SettingError(f"{fault}\nPrepare the data with {option('recipe', 'preference')}.")
        pool = Pool(data, self._fitting)
        refuse_weights(pool, "DPOTrainer")
        if losses := describe(pool.fits):
            warn(losses, stacklevel=3)
        items = np.sort(pool.draw((self._seed, 0)))
        keys = [view.prefix + key for view in pool.layout.views for key in ("input_ids", "labels")]
        schema = schema_of(pool, items, labelled=False)
        schema = pa.schema(schema.field(key) for key in keys)
        tables = (table_of(pool, block, schema) for block in pool.blocks(items))
        return datasets.Dataset(pa.concat_tables(tables))


def _collate_pairs(collate: Collator, pairs: list[dict[str, Any]]) -> Batch:
    """All chosen rows, then all rejected ones.

    TRL's own collator trains everything after a shared prompt, also the user's turns inside an answer.
    """
    views = collate(pairs)
    ids, attention, labels = (
        torch.cat([views[view.prefix + key] for view in collate.layout.views])
        for key in ("input_ids", "attention_mask", "labels")
    )
    known = {key: torch.tensor(value) for key, value in views.items() if key.startswith("ref_")}
    trained = (labels != IGNORE).long()
    return known | {"input_ids": ids, "attention_mask": attention, "completion_mask": trained}


def _checked_copy(args: Any, kind: Any) -> Any:
    """The configuration, to be changed without changing the caller's."""
    if not isinstance(args, kind):
        raise SettingError(f"This trainer needs its configuration. Pass args={kind.__name__}(...).")
    for name, way_out in _NOT_FOR_STORES.items():
        if getattr(args, name, None):
            raise SettingError(f"{name} cannot apply to a store, which makes its own batches.\n{way_out}")
    return copy.copy(args)
