"""Save a model folder for each chat template of the agent benchmark, all with Qwen's vocabulary.

    python benchmarks/stand_ins.py qwen.tiktoken models

Each folder has one of TRL's templates, and that model's control tokens added. So the template is the only
thing that differs between them. Give a folder to prepare.py as a tokenizer, such as `models/gptoss`.
"""

import importlib.util
import sys
from pathlib import Path

import tokentint as tt

TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
MODELS = {
    "qwen3": ({"eos_token": "<|im_end|>"}, TAGS),
    "gptoss": ({"eos_token": "<|return|>"}, "<|start|> <|end|> <|message|> <|channel|> <|call|> <|return|>"),
    "glm4_7": (
        {},
        f"{TAGS} [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> "
        "<arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "llama3_1": (
        {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"},
        "<|begin_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>",
    ),
    "gemma4": (
        {"bos_token": "<bos>", "eos_token": "<eos>"},
        "<bos> <eos> <|turn> <turn|> <|tool> <tool|> <|tool_call> <tool_call|> "
        '<|tool_response> <tool_response|> <|channel> <channel|> <|think|> <|"|>',
    ),
}

if __name__ == "__main__":
    rank_file, out = sys.argv[1:]
    templates = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    for name, (named, added) in MODELS.items():
        tokenizer = tt.load_tokenizer(rank_file, "qwen", added_tokens=added.split(), **named)
        source = (templates / f"{name}.jinja").read_text(encoding="utf-8")
        tokenizer.save(Path(out, name), chat_templates={"default": source})
