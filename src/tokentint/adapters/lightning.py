"""A Lightning data module."""

import warnings
from typing import Any

import lightning

from tokentint.adapters.torch import DataLoader
from tokentint.adapters.trainer_settings import naming
from tokentint.errors import SettingError
from tokentint.plan import Mix
from tokentint.store import Store

__all__ = ["DataModule"]


class DataModule(lightning.LightningDataModule):
    """Takes the settings of `tokentint.adapters.torch.DataLoader`, and the ranks from the trainer.

    Validation and test data are never shuffled, and keep their last step whatever `drop_last` says.

        train, validation = store.split(0.05)
        lightning.Trainer().fit(module, DataModule(train, validation, batch_size=4, max_length=1024))
    """

    def __init__(
        self,
        train: Store | Mix,
        validation: Store | Mix | None = None,
        test: Store | Mix | None = None,
        *,
        batch_size: int = 8,
        max_length: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self._parts = {"train": train, "validation": validation, "test": test}
        self._settings = {"batch_size": batch_size, "max_length": max_length} | settings
        self._training: DataLoader | None = None
        if validation is None:
            # Lightning takes the method's presence to mean that there is validation data.
            self.val_dataloader = None  # type: ignore[assignment]

    def train_dataloader(self) -> DataLoader:
        loader = self._loader("train")
        if self._training is None:
            self._check_evaluation_sets()
        self._training = loader
        return loader

    def val_dataloader(self) -> DataLoader:
        return self._evaluation_loader("validation")

    def test_dataloader(self) -> DataLoader:
        if self._parts["test"] is None:
            raise SettingError("The data module has no test data. Pass a store as test.")
        return self._evaluation_loader("test")

    def loss_weight(self, batch_idx: int) -> float:
        """What to multiply a training batch's mean loss by, so that every token in an update counts the same.

        Lightning averages over ranks and accumulated batches, however few trained tokens each one has.

            def training_step(self, batch, batch_idx):
                return self.model(**batch).loss * self.trainer.datamodule.loss_weight(batch_idx)
        """
        if self._training is None or self.trainer is None:
            raise SettingError("No training is under way. Call loss_weight in training_step.")
        loader, window = self._training, self.trainer.accumulate_grad_batches
        first = batch_idx - batch_idx % window
        steps = range(first, min(first + window, self.trainer.num_training_batches))
        total = sum(loader.trained_tokens(step, all_ranks=True) for step in steps)
        return float(loader.trained_tokens(batch_idx) * window * loader.loader.world_size / max(total, 1))

    def _check_evaluation_sets(self) -> None:
        """Lightning asks for these only after an epoch, or after all training."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are given when the loader is made for use.
            for part in ("validation", "test"):
                if self._parts[part] is not None:
                    self._evaluation_loader(part)

    def _evaluation_loader(self, part: str) -> DataLoader:
        with naming(f"The {part} set"):
            return self._loader(part, shuffle=False, drop_last=False)

    def _loader(self, part: str, **changes: Any) -> DataLoader:
        # Model-parallel strategies give the same batches to the ranks that share a model.
        ranks = (self.trainer and self.trainer.distributed_sampler_kwargs) or {"rank": 0, "num_replicas": 1}
        dealing = {"rank": ranks["rank"], "world_size": ranks["num_replicas"]}
        return DataLoader(self._parts[part], **dealing | self._settings | changes)  # type: ignore[arg-type]
