"""DPO on the loader's packed pairs. The models read packed rows, and TRL's loss reads a row for each side."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import datasets
import torch
from tqdm.auto import tqdm

from tokentint.adapters import trainer_settings
from tokentint.adapters.attention.adapting import transformers_model
from tokentint.adapters.attention.for_trainers import PackedModels
from tokentint.adapters.losses.unweighted import refuse_weights
from tokentint.adapters.model_inputs import ModelInputs
from tokentint.adapters.preferences import unpackable
from tokentint.adapters.preferences.checkpoints import check_resuming
from tokentint.adapters.preferences.padded import REFERENCE_KEYS, PaddedPairTraining
from tokentint.adapters.preferences.scoring import PAIR_KEYS, PackedSides
from tokentint.adapters.preferences.uneven import MetricSums, UnevenRanks
from tokentint.adapters.resuming import drop_loader_note
from tokentint.adapters.torch import DataLoader
from tokentint.adapters.trainer_batches import TrainingBatches, worker_options
from tokentint.batch.collating import Batch
from tokentint.config.batching import Arranging
from tokentint.errors import SettingError
from tokentint.plan import Mix
from tokentint.store import Store


class PackedPairTraining(PaddedPairTraining):
    """Goes before `trl.DPOTrainer` among the bases. Without `pack` it only guards resuming."""

    accelerator: Any
    precompute_ref_logps: bool
    _batches: TrainingBatches | None = None
    _precomputed: torch.Tensor | None = None
    """By `pair_idx`, the reference's log-probabilities of the chosen and the rejected answer."""
    _share_of_pair: float | None = None
    """What one pair counts for in the update under way."""

    def __init__(
        self, model: Any, ref_model: Any, args: Any, *, check_model: bool = True, **options: Any
    ) -> None:
        self._arranging = trainer_settings.take_settings(options, Arranging)
        self._packs = bool(self._arranging.get("pack"))
        if not self._packs:
            unpackable.refuse_without_packing(self._arranging)
        self._data = trainer_settings.first_prepared(options)
        self._packed_models = PackedModels(self, self._data.tokenizer_info.vocab_size, check_model)
        self._metric_sums = MetricSums()
        super().__init__(model, ref_model, args, **options)
        if self._packs:
            for each in filter(None, [self.model, self.ref_model]):
                unpackable.refuse_unprobed_faults(each)
            self.train_dataset = self._data
            self._batches = TrainingBatches(self, self._fitting | self._arranging)

    def _training_pairs(self, data: Store | Mix) -> Any:
        """TRL insists on a `datasets.Dataset`, and reads only its column names."""
        return datasets.Dataset.from_dict({"pair_idx": [0]}) if self._packs else super()._training_pairs(data)

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **options: Any) -> Any:
        check_resuming(resume_from_checkpoint, self.args, self._packs)
        if self._batches is not None:
            self._batches.go_on_from(resume_from_checkpoint)
        try:
            return super().train(resume_from_checkpoint, *more, **options)
        finally:
            self._packed_models.release()
            self._share_of_pair = None

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if self._batches is None:
            drop_loader_note(self.state)
        else:
            self._batches.before_saving()
        super()._save_checkpoint(*arguments, **options)

    def get_train_dataloader(self) -> Any:
        if self._batches is None:
            return super().get_train_dataloader()
        if self._precomputed is not None and self.train_dataset is not self._data:
            raise SettingError(
                "train_dataset has been replaced, and the reference's log-probabilities are those of the "
                "earlier pairs.\nMake a new trainer for these, or leave out precompute_ref_log_probs."
            )
        loader = self._batches.loader(ModelInputs(PAIR_KEYS))
        refuse_weights(loader.loader.pool, "DPOTrainer")
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._batches is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        return self._batches.resumed(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any) -> Any:
        """Also counts the pairs of this update, over all its batches and ranks."""
        batches, counted = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._packs and batches:
            on_this_rank = torch.tensor(sum(len(batch["pair_idx"]) for batch in batches), device=device)
            pairs = self.accelerator.reduce(on_this_rank, "sum").item()
            # Gradients are averaged over ranks, and Trainer averages over batches.
            self._share_of_pair = self.args.world_size * len(batches) / pairs
        return batches, counted

    def _compute_loss(self, model: Any, inputs: Batch, return_outputs: bool) -> Any:
        if "side_idx" not in inputs:
            return super()._compute_loss(model, inputs, return_outputs)
        if return_outputs:
            fault = "Packed pairs give no logits for each side, so return_outputs cannot apply."
            raise SettingError(f"{fault}\nLeave it out, or leave out pack.")
        sides = self._sides_for(model, inputs)
        if self._precomputed is None:
            reference = self._reference_log_probs(inputs)
        else:
            reference = self._precomputed[inputs["pair_idx"]]
        padded = sides.as_padded() | dict(zip(REFERENCE_KEYS, reference.T, strict=True))
        outputs = sides.scores(model, self.aux_loss_enabled)

        ranks, metrics = UnevenRanks(self.accelerator, sides), self._metrics["train"]
        lengths_before = {name: len(means) for name, means in metrics.items()}
        with self._as_if_precomputed_on(ranks):
            loss = super()._compute_loss(lambda **_: outputs, padded, False)
        if not sides.pairs:
            loss = outputs.log_probs.sum()  # 0, yet part of the graph, so that the ranks stay in step.
        if not self.model.training:
            return loss
        # A subclass may keep metrics of its own in the same lists.
        latest = {
            name: means[-1] for name, means in metrics.items() if len(means) > lengths_before.get(name, 0)
        }
        self._metric_sums.add(latest, ranks)
        return loss if self._share_of_pair is None else loss * (sides.pairs * self._share_of_pair)

    @contextlib.contextmanager
    def _as_if_precomputed_on(self, ranks: UnevenRanks) -> Iterator[None]:
        """TRL's loss then runs no reference model, and gathers its metrics through `ranks`."""
        before = self.accelerator, self.precompute_ref_logps
        self.accelerator, self.precompute_ref_logps = ranks, True
        try:
            yield
        finally:
            self.accelerator, self.precompute_ref_logps = before

    def _sides_for(self, model: Any, batch: Batch) -> PackedSides:
        """Before a model's first batch, this checks it and gives it attention for forests."""
        inputs_of = ModelInputs.of(transformers_model(model).forward)
        with unpackable.in_terms_of_pairs(model):
            return PackedSides(self._packed_models.prepare(model, batch, inputs_of))

    def _reference_log_probs(self, batch: Batch) -> torch.Tensor:
        """A row for each pair. TRL switches an adapter off, and applies `ld_alpha`."""
        model = self._reference_model()
        sides = self._sides_for(model, batch)
        return torch.stack(self.compute_ref_log_probs(sides.stand_in(model), sides.as_padded()), dim=1)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        if not self._packs or dataset is not self.train_dataset:
            return super()._precompute_ref_logps(dataset, name, batch_size)
        unpackable.refuse_unprobed_faults(self._reference_model())
        loader = self._every_pair(batch_size)
        stores = loader.loader.pool.mix.stores.values()
        log_probs = torch.zeros(sum(map(len, stores)), 2, device=self.args.device)
        is_quiet = self.args.disable_tqdm or not self.is_local_process_zero()
        try:
            for batch in tqdm(loader, "Reference log-probabilities", disable=is_quiet):
                batch = self._prepare_inputs(batch)
                log_probs[batch["pair_idx"]] = self._reference_log_probs(batch).float()
        finally:
            self._packed_models.release()
        self._precomputed = self.accelerator.reduce(log_probs, "sum")
        return dataset

    def _every_pair(self, batch_size: int) -> DataLoader:
        """Each once, fitted as for training. A mix's weights would draw other pairs in each epoch."""
        data, args = self._data, self.args
        everything = Mix(data.stores, data.layout) if isinstance(data, Mix) else data
        settings = self._fitting | self._arranging | {"shuffle": False} | worker_options(args)
        ranks = {"rank": args.process_index, "world_size": args.world_size}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The loader for training says what was cut.
            loader = DataLoader(
                everything, batch_size, collate_fn=ModelInputs(PAIR_KEYS), **ranks, **settings
            )
        refuse_weights(loader.loader.pool, "DPOTrainer")
        return loader

    def log(self, logs: dict[str, float], *more: Any, **options: Any) -> None:
        if self.model.training:
            self._metrics["train"].update(self._metric_sums.take_means())
        super().log(logs, *more, **options)
