import re
from importlib.metadata import distribution

import pytest

from tests.support import SMOLLM2
from tokentint.errors import RecipeError, SettingError


def lines(result):
    return {line[:17].strip(): line[17:] for line in result.stdout.splitlines()}


@pytest.fixture(scope="module")
def smollm2_folder(smollm2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    smollm2.save(folder)
    return folder


def test_a_template_that_ignores_tools(cli):
    result = cli("check", "--tokenizer", SMOLLM2)
    printed = lines(result)
    assert printed["System messages"] == "kept"
    assert printed["Tool calls"].startswith("not kept")
    assert printed["History"] == "not rewritten"
    assert printed["A turn stops at"] == "<|im_end|> (id 2)"
    assert printed["Encoder"].startswith("fastokens")
    assert re.search(r"trained +assistant .*<\|im_end\|>", result.stdout)


def test_a_template_that_rewrites_history(cli, smollm2_folder):
    template = distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")
    result = cli("check", "--tokenizer", smollm2_folder, "--chat-template", template)
    printed = lines(result)
    assert {printed[name] for name in ("Tools", "Tool calls", "Tool results", "Reasoning")} == {"kept"}
    assert printed["History"].startswith("rewritten")
    assert re.search(r"trained +tool_call", result.stdout)
    assert re.search(r"\n {11}tool ", result.stdout)


def test_variables_date_and_stop_token_reach_the_template(cli, gpt2_folder, tmp_path):
    (tmp_path / "own.jinja").write_text(
        "{{ mood }} {{ strftime_now('%Y') }}\n"
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<|endoftext|>"
        "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    flags = ("--var", "mood=calm", "--date", "1999-05-01", "--stop-token", "<|endoftext|>")
    result = cli("check", "--tokenizer", gpt2_folder, "--chat-template", tmp_path / "own.jinja", *flags)
    assert "calm 1999" in result.stdout.replace("¦", "")
    assert "--date" in lines(result)["Date"]


def test_a_tokenizer_without_a_template(cli, gpt2_folder):
    result = cli("check", "--tokenizer", gpt2_folder)
    assert lines(result)["Chat template"].startswith("none")
    assert lines(result)["A turn stops at"] == "<|endoftext|> (id 50256)"
    assert re.search(r"trained +response", result.stdout)


def test_a_tokenizer_without_an_eos(cli):
    assert (
        "--eos-token"
        in lines(cli("check", "--tokenizer", "google-bert/bert-base-uncased"))["A turn stops at"]
    )


def test_mistakes(cli, gpt2_folder, tmp_path):
    with pytest.raises(SettingError, match="--tokenizer NAME"):
        cli("check")
    with pytest.raises(RecipeError, match="Cannot read the chat template"):
        cli("check", "--tokenizer", gpt2_folder, "--chat-template", tmp_path / "absent.jinja")


@pytest.mark.parametrize(("kind", "code", "verdict"), [("gpt2", 0, "safe."), ("bloom", 1, "not safe.")])
def test_the_exit_status_says_whether_packing_is_safe(cli, gpt2, tmp_path, kind, code, verdict):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=gpt2.vocab_size, hidden_size=16, n_layer=2, n_head=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    bare = lines(cli("check", "--model", tmp_path, code=code))
    assert bare["Packing"].startswith(verdict)
    assert bare["Tokenizer"].startswith("not checked")
    gpt2.save(tmp_path)
    assert lines(cli("check", "--model", tmp_path, code=code))["EOS"] == "<|endoftext|> (id 50256)"
