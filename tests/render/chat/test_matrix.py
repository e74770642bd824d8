"""Every original template that TRL ships, on every kind of conversation: right, or refused with its cause."""

import functools
import json
import os.path

import pytest

from tests.render.chat import oracle
from tests.render.chat.helpers import ORIGINALS, TEMPLATES, render, renderer_for, template
from tests.render.chat.oracle import CONVERSATIONS
from tokentint.core.notes import note

# Templates that read their input in one form only. transformers leaves it to the caller to know which.
WANT_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
WANT_API_FORM = ("deepseek_r1", "deepseekv3")

# What each family's makers document as ending generation, beside the stand-in `<EOS>`. The longest
# prefix of a template's name decides.
STOPS = {
    "": ("<|im_end|>",),
    "cohere": ("<|END_OF_TURN_TOKEN|>",),
    "deepseek": ("<｜end▁of▁sentence｜>",),
    "diffusion_gemma": ("<turn|>", "<|tool_response>"),
    "gemma": ("<end_of_turn>",),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "glm": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "idefics": ("<end_of_utterance>",),
    "inkling": ("<|content_model_end_sampling|>",),
    "laguna": ("</assistant>",),
    "llama3": ("<|eot_id|>",),
    "llava": ("</s>",),
    "mistral": ("<EOS>",),
    "muse": ("<|eot|>",),
    "olmo3": ("<EOS>",),
    "phi3": ("<|end|>",),
    "phi4_mini": ("<|end|>",),
    "smolvlm": ("<end_of_utterance>",),
}


@functools.cache
def renderer(name):
    return renderer_for(template(name))


def adapted(name, messages):
    if name in WANT_PARTS:
        return oracle.as_parts(messages)
    if name.startswith(WANT_API_FORM):
        return oracle.as_api(messages)
    return messages


def test_the_matrix_is_whole():
    assert len(ORIGINALS) == 108


@pytest.mark.parametrize("kind", CONVERSATIONS)
@pytest.mark.parametrize("name", ORIGINALS)
def test_right_or_refused(name, kind):
    record, stops = CONVERSATIONS[kind], STOPS[max(filter(name.startswith, STOPS), key=len)]

    def write(messages, prompt):
        return oracle.reference(template(name), adapted(name, messages), record.get("tools"), prompt)

    result = render(renderer(name), record)
    assert set(renderer(name).stop_tokens) <= set(stops)
    if not result.problems:
        oracle.judge(result, record, write, stops, reported=note("prompt_contradicted") in result.notes)
        return
    assert kind not in ("plain", "padded")
    messages, problem = record["messages"], result.problems[0]
    ends = [at + 1 for at, message in enumerate(messages) if message["role"] == "assistant"]
    try:
        texts = "".join(write(messages[:end], False) for end in ends)
    except Exception:
        assert problem.reason in ("refused by the template", "dropped by the template")
        return
    assert problem.reason == "dropped by the template"
    lost = [at + 1 for at, m in enumerate(messages) if any(word not in texts for word in oracle.words_of(m))]
    causes = [f"message {number} (" for number in lost]
    causes += ["definition of tool 1"] * ("tools" in record and "Zdefinition" not in texts)
    assert any(cause in problem.message for cause in causes), "refused without need"


# Where trained text differs from TRL's tags: (our start, theirs, our end, theirs), the templates, and why.
DECLARED = [
    (
        ("", "", "", "\n"),
        "diffusion_gemma gemma idefics laguna lfm2 nemotron phi3 qwen smol",
        "TRL trains the newline after the stop token, which no model generates",
    ),
    (("", "", "EOS>", "|im_end|>\n"), "olmo3", "only EOS is known to stop, and only the last turn has it"),
    (("", "", "return|>", "end|>"), "gptoss", "<|end|> closes past turns, but does not stop generation"),
    (("</think>", "", "", ""), "deepseekv4", "the prompt opens a think block, which TRL's history lacks"),
    (("", "<think>", "", "\n"), "nemotron", "the prompt supplies <think>"),
    (
        ("\n", "", "", "\n"),
        "qwen3_5_think qwen3_6 qwen3_8 qwen3_thinking",
        "the prompt has one newline of two",
    ),
    (("", "<think>\n\n</think>\n\n", "", "\n"), "qwen3", "TRL's edit adds think blocks to past turns"),
    (("", "", "", "\n<EOS>"), "phi3", "generation stops at <|end|>, before the further EOS"),
    (("", "", "", "<EOS>"), "phi4_mini", "generation stops at <|end|>, before the further EOS"),
    (
        ("<|turn>model\n", "", "", "\n"),
        "diffusion_gemma",
        "no prompt supplies the header after a tool result",
    ),
    (("", "<|channel>thought\n", "", "\n"), "gemma4_v10", "the prompt opens the thought channel"),
    (
        ("<think>", "", "thought1\n</think>\nZanswer1\n</assistant>", "answer1\n</assistant>\n"),
        "laguna",
        "the prompt turns thinking off, so TRL trains no reasoning; here it is trained, with a warning",
    ),
    (
        ("", "", "thought1\n</think>\n\nZanswer1<|im_end|>", "answer1<|im_end|>\n"),
        "qwen3_5_nothink",
        "the prompt turns thinking off, so TRL trains no reasoning; here it is trained, with a warning",
    ),
]


def difference(ours, theirs):
    """What two texts do not share before their first unique word, and after it."""
    (our_start, our_end), (their_start, their_end) = (text.split("Z", 1) for text in (ours, theirs))
    before = len(os.path.commonprefix([our_start[::-1], their_start[::-1]]))  # noqa: RUF071
    after = len(os.path.commonprefix([our_end, their_end]))  # noqa: RUF071
    starts = (start[: len(start) - before] for start in (our_start, their_start))
    return (*starts, our_end[after:], their_end[after:])


@pytest.mark.parametrize("name", [n for n in ORIGINALS if (TEMPLATES / f"{n}_training.jinja").exists()])
def test_differences_from_trls_tags_are_declared(name):
    # TRL's tags cover one render, in which most templates keep only the last turn's reasoning.
    one_thought = {"messages": CONVERSATIONS["reasoning"]["messages"][:2]}
    allowed = [known for known, names, _ in DECLARED if name.startswith(tuple(names.split()))]
    found = set()
    for record in (CONVERSATIONS["plain"], CONVERSATIONS["system"], CONVERSATIONS["tool"], one_thought):
        result = render(renderer(name), record)
        if result.problems:
            continue
        ours = [text for sequence in result.sequences for text in sequence.trained]
        messages = adapted(name, json.loads(json.dumps(record["messages"])))
        theirs = oracle.tagged(template(f"{name}_training"), messages, record.get("tools"))
        found |= {difference(*pair) for pair in zip(ours, theirs, strict=True)}
    assert found, "nothing was compared"
    assert found <= {("", "", "", ""), *allowed}
