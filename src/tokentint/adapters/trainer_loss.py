"""The loss of a `transformers.Trainer` as a mean over trained tokens, across batches and ranks."""

from collections.abc import Iterator
from typing import Any

import torch

from tokentint.adapters.checkpoint_settings import SavesStopTokens
from tokentint.batch.collating import Batch
from tokentint.batch.unpadded import IGNORE


class TokenLoss(SavesStopTokens):
    """Goes before a trainer class among the bases."""

    _weight_of_token: float | None = None
    _eval_sums: "torch.Tensor | None" = None
    """The summed loss, and the count of its tokens."""
    _batch_targets = 0

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any) -> Any:
        """Also finds what a token weighs in this update, over all its batches and ranks."""
        batches, counted = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._weight_of_token = None
        if batches and "labels" in batches[0] and self.compute_loss_func is None:
            on_this_rank = torch.tensor(sum(map(_targets, batches)), device=device)
            total = int(self.accelerator.reduce(on_this_rank, "sum"))
            # Gradients are averaged over ranks. With no count of its own, Trainer also averages batches.
            divisor = self.args.world_size * (len(batches) if counted is None else 1)
            self._weight_of_token = divisor / max(total, 1)
        return batches, counted

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The batch's mean loss, weighted here: some models take `num_items_in_batch` and ignore it."""
        weight = self._weight_of_token if model.training else 1.0
        if weight is None or "labels" not in inputs or self.compute_loss_func is not None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        targets = _targets(inputs)
        result = super().compute_loss(model, inputs, return_outputs, None)
        loss = result[0] if return_outputs else result
        if not targets:
            loss = loss.nan_to_num() * 0  # Still part of the graph, so that the ranks stay in step.
        if model.training:
            loss = loss * (targets * weight)
        else:
            self._batch_targets = targets
        return (loss, result[1]) if return_outputs else loss

    def prediction_step(self, model: Any, inputs: Batch, *more: Any, **options: Any) -> Any:
        state = self.accelerator.gradient_state
        is_filled_up = self.args.world_size > 1 and state.end_of_dataloader and state.remainder > 0
        if is_filled_up and "labels" in inputs:
            # accelerate fills the last step with examples from the start, which must not count twice.
            real = state.remainder - self.args.process_index * self.args.eval_batch_size
            inputs["labels"][max(real, 0) :] = IGNORE
        self._batch_targets = 0
        result = super().prediction_step(model, inputs, *more, **options)
        if self._batch_targets and self._eval_sums is not None:
            self._eval_sums[0] += result[0].float() * self._batch_targets
            self._eval_sums[1] += self._batch_targets
        return result

    def evaluation_loop(self, *arguments: Any, **options: Any) -> Any:
        """Gives the loss as a mean over trained tokens, where Trainer's own is a mean of batches' means."""
        self._eval_sums = torch.zeros(2, device=self.args.device)
        try:
            output = super().evaluation_loop(*arguments, **options)
            loss, targets = self.accelerator.reduce(self._eval_sums, "sum").tolist()
        finally:
            self._eval_sums = None
        key = f"{options.get('metric_key_prefix', 'eval')}_loss"
        if targets:
            output.metrics[key] = loss / targets
        return output


def _targets(batch: Batch) -> int:
    return int((batch["labels"] != IGNORE).sum())
