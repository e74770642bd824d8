"""TRL's own trainers get from an export what the store holds, and adapters are saved ready to serve."""

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset

import tokentint as tt
from tests.adapters.attention.forests import tiny
from tests.adapters.helpers import plain_descent, reference_steps, weights
from tests.support import SMOLLM2
from tokentint.adapters.trl import DPOTrainer, SFTTrainer

SMALL = {"vocab_size": 49152, "num_hidden_layers": 1, "hidden_size": 4}
SUMS = [(f"What is {n} + {n}?", str(n + n)) for n in (2, 30)]


def prepare(rows, **settings):
    return tt.prepare(rows, SMOLLM2, system="Be brief.", workers=1, **settings)


@pytest.fixture(scope="module")
def pairs():
    rows = [{"prompt": asked, "chosen": said, "rejected": "No idea.", "margin": 0.5} for asked, said in SUMS]
    return prepare(rows, keep=["margin"])


@pytest.fixture(scope="module")
def tokenizer(pairs):
    return transformers.AutoTokenizer.from_pretrained(pairs.tokenizer_path)


def as_messages(store, folder, **settings):
    tt.export(store, folder / "messages.jsonl", to="messages", **settings)
    return Dataset.from_json(str(folder / "messages.jsonl"), cache_dir=str(folder))


def only_batch(trainer):
    """Trains for a step, and gives what the loss was computed on."""
    batches, compute_loss = [], trainer.compute_loss

    def recording(model, inputs, **options):
        batches.append(inputs)
        return compute_loss(model, inputs, **options)

    trainer.compute_loss = recording
    trainer.train()
    [batch] = batches
    return batch


def unpadded(ids, mask):
    return [row[is_real.bool()].tolist() for row, is_real in zip(ids, mask, strict=True)]


def test_a_reward_model_gets_the_stores_ids(pairs, tokenizer, tmp_path):
    tt.export(pairs, tmp_path / "pairs.parquet", max_length=1024)
    ids = Dataset.from_parquet(str(tmp_path / "pairs.parquet"), cache_dir=str(tmp_path))
    ids = ids.rename_columns({"chosen_input_ids": "chosen_ids", "rejected_input_ids": "rejected_ids"})
    config = tiny("llama", **SMALL, num_labels=1).config
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    args = trl.RewardConfig(**plain_descent(tmp_path), max_length=None)
    batch = only_batch(trl.RewardTrainer(model, args, train_dataset=ids, processing_class=tokenizer))
    rows = unpadded(batch["input_ids"], batch["attention_mask"])
    expected = [tuple(view.ids.tolist() for view in pair.views.values()) for pair in pairs]
    assert sorted(zip(rows[:2], rows[2:], strict=True)) == sorted(expected)
    assert batch["margin"].tolist() == [0.5, 0.5]


@pytest.mark.filterwarnings("ignore:.*labelled false")
@pytest.mark.parametrize("source", ["pairs", "labelled chats"])
def test_kto_gets_the_stores_ids_and_labels_and_scores_a_newline_more(source, pairs, tokenizer, tmp_path):
    if source == "pairs":
        messages = as_messages(pairs, tmp_path)
        examples = [(view, side == "chosen") for pair in pairs for side, view in pair.views.items()]
    else:
        rows = [{"prompt": asked, "completion": said, "label": said == "4"} for asked, said in SUMS]
        chats = prepare(rows, recipe="chat")
        messages = as_messages(chats, tmp_path, keep_false=True).map(
            lambda row: {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]},
            remove_columns="messages",
        )
        examples = list(zip(chats, [True, False], strict=True))
    args = trl.KTOConfig(**plain_descent(tmp_path, per_device_train_batch_size=len(examples)))
    models = tiny("llama", **SMALL), tiny("llama", **SMALL)
    batch = only_batch(trl.KTOTrainer(*models, args, train_dataset=messages, processing_class=tokenizer))
    whole, scored = (
        unpadded(batch["input_ids"], batch[key]) for key in ("attention_mask", "completion_mask")
    )
    newline = tokenizer.encode("\n")
    expected = [
        (each.ids.tolist(), each.ids[each.trained].tolist() + newline, good) for each, good in examples
    ]
    assert sorted(zip(whole, scored, map(bool, batch["label"]), strict=True)) == sorted(expected)


def test_grpo_continues_the_stores_prompts_and_rewards_by_its_columns(tokenizer, tmp_path):
    rows = [{"question": asked, "answer": said, "rule": {"points": len(said)}} for asked, said in SUMS]
    prompts, given = prepare(rows, recipe="chat", prompt_only=True, keep=["rule"]), []

    def reward(prompts, reference, rule, **_):
        given.extend(zip([prompt[-1]["content"] for prompt in prompts], reference, rule, strict=True))
        return [float(number) for number in range(len(prompts))]

    arguments = plain_descent(tmp_path, per_device_train_batch_size=4)
    args = trl.GRPOConfig(**arguments, num_generations=2, max_completion_length=2)
    messages = as_messages(prompts, tmp_path)
    trainer = trl.GRPOTrainer(tiny("llama", **SMALL), reward, args, messages, processing_class=tokenizer)
    batch = only_batch(trainer)
    expected = [prompt.ids.tolist() for prompt in prompts]
    assert sorted(unpadded(batch["prompt_ids"], batch["prompt_mask"])) == sorted(expected * 2)
    assert sorted(given, key=str) == sorted([tuple(row.values()) for row in rows] * 2, key=str)


def lora():
    return peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)


def test_peft_config_trains_packed_chats_as_each_alone(tokenizer, tmp_path):
    chats = prepare([{"question": asked, "answer": said} for asked, said in SUMS], recipe="chat")
    args = trl.SFTConfig(**plain_descent(tmp_path), packing=True, max_length=64)
    options = {"train_dataset": chats, "processing_class": tokenizer, "peft_config": lora()}
    trainer = SFTTrainer(tiny("llama", **SMALL), args, **options)
    expected = peft.get_peft_model(tiny("llama", **SMALL), lora())
    expected.load_state_dict(trainer.model.state_dict())
    before = weights(expected)
    assert len(only_batch(trainer)["input_ids"]) == 1
    reference_steps(expected, [chats], 0.1)
    assert (weights(expected) - before).abs().max() > 1e-4
    torch.testing.assert_close(weights(trainer.model), weights(expected), atol=1e-6, rtol=0)


def test_a_dpo_adapter_is_saved_with_the_template_and_the_stop_token(pairs, tmp_path):
    def base():
        return tiny("llama", **SMALL, eos_token_id=0)

    args = trl.DPOConfig(**plain_descent(tmp_path), max_length=64)
    DPOTrainer(base(), args=args, train_dataset=pairs, pack=True, peft_config=lora()).save_model()
    model = peft.PeftModel.from_pretrained(base(), tmp_path)
    model.get_base_model().generation_config = transformers.GenerationConfig.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chosen, question = pairs[0].views["chosen"], [{"role": "user", "content": SUMS[0][0]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert prompt["input_ids"][0].tolist() == chosen.ids[: chosen.trained.argmax()].tolist()
    stop = int(chosen.ids[chosen.trained][-1])
    said = model.generate(**prompt, max_new_tokens=3, sequence_bias=[[[stop], 100.0]])
    assert said[0, prompt["input_ids"].shape[1] :].tolist() == [stop]
