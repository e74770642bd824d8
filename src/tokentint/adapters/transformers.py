"""transformers' trainers, with a store or a mix as `train_dataset` and `eval_dataset`."""

from typing import Any

import transformers

from tokentint.adapters.trainer_mixin import StoreTraining

__all__ = ["Seq2SeqTrainer", "Trainer"]


class Trainer(StoreTraining, transformers.Trainer):
    """`transformers.Trainer`, which also takes `Loader`'s settings, such as `max_length` and `pack`.

    The batch size, seed, ranks, workers and `drop_last` come from the training arguments. Before the first
    packed step it checks that the model keeps examples apart, unless `check_model=False`.

        train, validation = store.split(0.05)
        args = transformers.TrainingArguments("run")
        Trainer(model, args, train_dataset=train, eval_dataset=validation, max_length=1024, pack=True).train()
    """

    def __init__(self, model: Any = None, args: Any = None, **options: Any) -> None:
        super().__init__(model, args, **options)


class Seq2SeqTrainer(StoreTraining, transformers.Seq2SeqTrainer):
    """The same for `transformers.Seq2SeqTrainer`, which can evaluate by generating.

    args = transformers.Seq2SeqTrainingArguments("run", predict_with_generate=True)
    Seq2SeqTrainer(t5, args, train_dataset=train, eval_dataset=validation, max_length=512).train()
    """

    def __init__(self, model: Any = None, args: Any = None, **options: Any) -> None:
        super().__init__(model, args, **options)
