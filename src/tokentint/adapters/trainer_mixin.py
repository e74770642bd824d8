"""What makes a `transformers.Trainer` train on a store: its batches, and resuming."""

from typing import Any

import torch

from tokentint.adapters import trainer_settings
from tokentint.adapters.attention.for_trainers import PackedModels
from tokentint.adapters.checkpoint_settings import saved_tokenizer
from tokentint.adapters.losses.evaluation import EvaluationCollator, for_evaluation
from tokentint.adapters.model_inputs import ModelInputs, backbone, takes_colors
from tokentint.adapters.torch import DataLoader, Dataset
from tokentint.adapters.trainer_batches import TrainingBatches, worker_options
from tokentint.adapters.trainer_loss import TokenLoss
from tokentint.batch.collating import Batch
from tokentint.config.batching import Arranging, Fitting, Padding
from tokentint.errors import SettingError


class StoreTraining(TokenLoss):
    """Goes before a trainer class among the bases."""

    train_dataset: Any
    eval_dataset: Any

    def __init__(self, model: Any, args: Any, *, check_model: bool = True, **options: Any) -> None:
        self._arranging = trainer_settings.take_settings(options, Arranging)
        self._fitting = trainer_settings.take_settings(options, Fitting, Padding)
        data = trainer_settings.first_prepared(options)
        if data.layout.task == "preference":
            fault = "These examples are pairs of a chosen and a rejected answer."
            raise SettingError(f"{fault}\nTrain on them with tokentint.adapters.trl.DPOTrainer.")
        if options.get("processing_class") is None:
            options["processing_class"] = saved_tokenizer(data)
        sets = options.get("train_dataset"), options.get("eval_dataset")
        super().__init__(model=model, args=args, **self._before_start(options))
        self.train_dataset, self.eval_dataset = sets

        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            self._fitting.setdefault("encoder_decoder", True)
        self._batches = TrainingBatches(self, self._fitting | self._arranging)
        trainer_settings.check_vocabulary(self.model, data)
        self._packed_models = PackedModels(self, data.tokenizer_info.vocab_size, check_model)
        self._eval_sets: dict[int, tuple[Any, Dataset]] = {}
        self._stop_where_trained(data)
        # Fitted now, so that a set with nothing left fails before training and not after it.
        evaluation = self.eval_dataset if isinstance(self.eval_dataset, dict) else {None: self.eval_dataset}
        for key, part in evaluation.items():
            if part is not None:
                self._evaluation_examples(part, trainer_settings.evaluation_name(key))

    def _before_start(self, options: dict[str, Any]) -> dict[str, Any]:
        """The keywords for the trainer's own constructor. It must not take a mix for a stream."""
        return options | {"train_dataset": None}

    def _model_inputs(self) -> ModelInputs:
        if not self.args.remove_unused_columns:
            return ModelInputs(None)
        model = self._bare_model()
        colors = ["colors"] if takes_colors(backbone(model)) else []
        return ModelInputs.of(model.forward, [*self.label_names, *colors, "loss_weights"])

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **options: Any) -> Any:
        self._batches.go_on_from(resume_from_checkpoint)
        try:
            return super().train(resume_from_checkpoint, *more, **options)
        finally:
            self._packed_models.release()
            self._share_of_unit_weight, self._weights_unused = None, False

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        self._batches.before_saving()
        super()._save_checkpoint(*arguments, **options)

    def get_train_dataloader(self) -> DataLoader:
        return self._batches.loader(self._model_inputs())

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        return self._batches.resumed(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Never packed or shuffled, so that predictions come a row for each example, in source order."""
        examples = self._evaluation_examples(test_dataset, "The data to evaluate")
        collate = EvaluationCollator(examples.collate, self._model_inputs())
        options = worker_options(self.args) | {"batch_size": self.args.eval_batch_size, "collate_fn": collate}
        return self.accelerator.prepare_data_loader(torch.utils.data.DataLoader(examples, **options))

    def _evaluation_examples(self, data: Any, name: str) -> Dataset:
        if id(data) not in self._eval_sets:
            trainer_settings.first_prepared({"train_dataset": self.train_dataset, "eval_dataset": data})
            with trainer_settings.naming(name):
                examples = for_evaluation(Dataset, data, self._fitting, self.train_dataset)
            self._eval_sets[id(data)] = data, examples
        return self._eval_sets[id(data)][1]

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Any:
        if self._arranging.get("pack"):
            inputs = self._packed_models.prepare(model, inputs, self._model_inputs())
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """A caller may come here with a packed batch and without `training_step`."""
        if "visible_until" in inputs or (self._arranging.get("pack") and "position_ids" in inputs):
            inputs = self._packed_models.prepare(model, inputs, self._model_inputs())
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
