"""Pairs with a padded row for each side, held in a `datasets.Dataset` for TRL to shuffle and deal."""

from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from trl.models import prepare_deepspeed

from tokentint.adapters import trainer_settings
from tokentint.adapters.checkpoint_settings import SavesStopTokens, saved_tokenizer
from tokentint.adapters.losses.unweighted import refuse_weights
from tokentint.batch import Collator
from tokentint.batch.collating import Batch
from tokentint.config.batching import Fitting
from tokentint.core.columns import IGNORE
from tokentint.errors import SettingError
from tokentint.exports.arrow_tables import schema_of, table_of
from tokentint.plan import Mix, Pool, describe
from tokentint.store import Store
from tokentint.wording import option, warn

REFERENCE_KEYS = "ref_chosen_logps", "ref_rejected_logps"
"""Where TRL looks for each side's log-probability under the reference, if that is computed beforehand."""


class PaddedPairTraining(SavesStopTokens):
    """Goes before `trl.DPOTrainer` among the bases."""

    _precompute_engine: Any

    def __init__(self, model: Any, ref_model: Any, args: Any, **options: Any) -> None:
        self._fitting = {"max_length": args.max_length} | trainer_settings.take_settings(options, Fitting)
        data = trainer_settings.first_prepared(options)
        if options.get("processing_class") is None:
            options["processing_class"] = saved_tokenizer(data)
        self._seed = args.seed if args.data_seed is None else args.data_seed
        evaluation = options.get("eval_dataset")
        options["train_dataset"] = self._training_pairs(require_pairs(options.get("train_dataset")))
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

    def _training_pairs(self, data: Store | Mix) -> Any:
        return self._pairs(data)

    def _evaluation_pairs(self, data: Store | Mix, key: str | None = None) -> Any:
        with trainer_settings.naming(trainer_settings.evaluation_name(key)):
            return self._pairs(data)

    def _pairs(self, data: Store | Mix) -> Any:
        pool = Pool(require_pairs(data), Fitting(**self._fitting))
        refuse_weights(pool, "DPOTrainer")
        if losses := describe(pool.fits):
            warn(losses, stacklevel=3)
        items = np.sort(pool.draw((self._seed, 0)))
        keys = [view.prefix + key for view in pool.layout.views for key in ("input_ids", "labels")]
        schema = schema_of(pool, items, labelled=False)
        schema = pa.schema(schema.field(key) for key in keys)
        tables = (table_of(pool, block, schema) for block in pool.blocks(items))
        return datasets.Dataset(pa.concat_tables(tables))

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """TRL's own hands its result to other ranks in a data set's cache, which one in memory lacks."""
        if self.args.world_size == 1 or dataset.cache_files:
            return super()._precompute_ref_logps(dataset, name, batch_size)
        loader = torch.utils.data.DataLoader(dataset, batch_size, collate_fn=self.data_collator)
        model, by_batch = self._reference_model(), []
        for batch in self.accelerator.prepare_data_loader(loader):
            sides = torch.stack(self.compute_ref_log_probs(model, batch), dim=1)
            by_batch.append(self.accelerator.gather_for_metrics(sides).cpu())
        for key, values in zip(REFERENCE_KEYS, torch.cat(by_batch).T, strict=True):
            dataset = dataset.add_column(key, values.tolist())
        return dataset

    def _reference_model(self) -> Any:
        """The trained model stands in before its first step, or with its adapter switched off by TRL."""
        if self.ref_model is not None:
            return self.ref_model
        if not (self.is_deepspeed_enabled and self.precompute_ref_logps):
            return self.model
        if self._precompute_engine is None:  # DeepSpeed has not placed the weights before training starts.
            self._precompute_engine = prepare_deepspeed(self.model, self.accelerator)
        return self._precompute_engine


def require_pairs(data: Store | Mix | None) -> Store | Mix:
    if data is None or data.layout.task != "preference":
        fault = "DPOTrainer needs pairs of a chosen and a rejected answer to train on."
        raise SettingError(f"{fault}\nPrepare the data with {option('recipe', 'preference')}.")
    return data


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
