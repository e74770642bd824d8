"""A trainer's training batches: the loader's own order, dealt to the trainer's ranks and resumed."""

import math
from collections.abc import Callable
from typing import Any

from tokentint.adapters import trainer_settings
from tokentint.adapters.resuming import ResumeGuard
from tokentint.adapters.torch import DataLoader
from tokentint.batch.collating import Batch
from tokentint.errors import SettingError


class TrainingBatches:
    """`settings` are the loader's. The batch size, seed, ranks and workers are the trainer's."""

    def __init__(self, trainer: Any, settings: dict[str, Any]) -> None:
        _refuse_other_parallelism(trainer)
        self._trainer, self._resume_guard = trainer, ResumeGuard()
        self.settings = trainer_settings.from_strategy(trainer.args) | settings
        trainer.add_callback(self._resume_guard)

    def go_on_from(self, checkpoint: Any) -> None:
        """Takes `resume_from_checkpoint`, before training starts."""
        self._resume_guard.read(checkpoint, self._trainer.args)

    def before_saving(self) -> None:
        if self._trainer.args.should_save:
            self._resume_guard.note_in(self._trainer.state)

    def loader(self, keep: Callable[[Batch], Batch]) -> DataLoader:
        """Not given to accelerate, which would divide one rank's batches among all ranks."""
        data, args = self._trainer.train_dataset, self._trainer.args
        if data is None:
            raise SettingError("There is nothing to train on. Pass a store or a mix as train_dataset.")
        loader = DataLoader(
            data,
            self._trainer._train_batch_size,
            collate_fn=keep,
            seed=args.seed if args.data_seed is None else args.data_seed,
            rank=args.process_index,
            world_size=args.world_size,
            drop_last=args.dataloader_drop_last,
            persistent_workers=args.dataloader_persistent_workers,
            **worker_options(args),
            **self.settings,
        )
        self._resume_guard.watch(loader, args)
        return loader

    def resumed(self, loader: DataLoader, batches_done: int) -> DataLoader:
        """`batches_done` counts within the epoch that the trainer's checkpoint is in."""
        updates = math.ceil(len(loader) / self._trainer.args.gradient_accumulation_steps)
        loader.seek(self._trainer.state.global_step // updates, batches_done)
        return loader


def worker_options(args: Any) -> dict[str, Any]:
    names = "num_workers", "pin_memory", "prefetch_factor", "multiprocessing_context"
    return {name: getattr(args, f"dataloader_{name}", None) for name in names}


def _refuse_other_parallelism(trainer: Any) -> None:
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise SettingError(
            "This trainer deals whole rows to ranks, so it does no tensor, context or sequence "
            "parallelism.\nUse transformers' own Trainer with tokentint.adapters.torch.Dataset."
        )
    if trainer.args.n_gpu > 1:
        raise SettingError(
            f"One process sees {trainer.args.n_gpu} GPUs, and nn.DataParallel cannot weigh their tokens.\n"
            "Start with torchrun or accelerate launch, or choose one with CUDA_VISIBLE_DEVICES."
        )
