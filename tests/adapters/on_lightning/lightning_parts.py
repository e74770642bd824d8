"""A Lightning module that notes its batches, and a quiet trainer."""

import lightning
import torch

from tests.adapters.helpers import numbers_in, tiny_llama


class Tuned(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.trained, self.validated = tiny_llama(), [], []

    def training_step(self, batch, batch_idx):
        self.trained.append(numbers_in(batch["input_ids"]))
        return self.model(**batch).loss * self.trainer.datamodule.loss_weight(batch_idx)

    def validation_step(self, batch):
        self.validated.append(numbers_in(batch["input_ids"]))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def quiet_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {
        "accelerator": "cpu",
        "enable_checkpointing": "callbacks" in options,
        "num_sanity_val_steps": 0,
    }
    return lightning.Trainer(**quiet | defaults | options)
