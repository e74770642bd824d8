"""One way to make either supervised trainer."""

import tokenizers
import transformers

from tests.adapters.helpers import VOCAB, plain_descent

KINDS = ("Trainer", "SFTTrainer")


def toy_tokenizer():
    """TRL wants one, and stores made by hand have none."""
    model = tokenizers.models.WordLevel({f"t{number}": number for number in range(VOCAB)}, unk_token="t0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), pad_token="t0", bos_token="t1", eos_token="t2"
    )


def make_trainer(kind, model, data, folder, arguments=None, **options):
    arguments = plain_descent(folder, **arguments or {})
    if kind == "Trainer":
        from tokentint.adapters.transformers import Trainer

        return Trainer(model, transformers.TrainingArguments(**arguments), train_dataset=data, **options)

    from trl import SFTConfig

    from tokentint.adapters.trl import SFTTrainer

    if data.tokenizer_info.name == "made":
        options["processing_class"] = toy_tokenizer()
    return SFTTrainer(model, SFTConfig(**arguments), train_dataset=data, **options)
