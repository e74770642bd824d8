"""Made-up templates in styles that TRL's collection lacks, each with what it should train of an answer."""

_SYSTEM = (
    "{% set ns = namespace(system='', rest=messages, round=0) %}"
    "{% if messages[0].role == 'system' %}"
    "{% set ns.system = messages[0].content %}{% set ns.rest = messages[1:] %}"
    "{% endif %}"
)


def _template(user, assistant, prompt="", head=""):
    """`user`, `assistant`, `prompt` and `head` are expressions; `m` is the message."""
    return (
        f"{_SYSTEM}{{{{ {head or repr('')} }}}}{{% for m in ns.rest %}}{{% if m.role == 'user' %}}"
        f"{{% set ns.round = ns.round + 1 %}}{{{{ {user} }}}}{{% else %}}{{{{ {assistant} }}}}{{% endif %}}"
        f"{{% endfor %}}{{{{ {prompt or repr('')} if add_generation_prompt }}}}"
    )


STYLES = {
    "system in the first turn": (
        _template(
            r"bos_token + '[INST] ' + (('<<SYS>>\n' + ns.system + '\n<</SYS>>\n\n' if loop.first and "
            "ns.system else '') + m.content).strip() + ' [/INST]'",
            "' ' + m.content.strip() + ' ' + eos_token",
        ),
        lambda text: f" {text} ",
    ),
    "system in the last turn": (
        _template(
            r"'[INST] ' + (ns.system + '\n\n' if ns.system and loop.revindex <= 2 else '') + m.content"
            " + '[/INST]'",
            "' ' + m.content|trim + eos_token",
            head="bos_token",
        ),
        lambda text: f" {text}",
    ),
    "plain names": (
        _template(
            "' USER: ' ~ m.content",
            "' ASSISTANT: ' ~ m.content ~ eos_token",
            "' ASSISTANT:'",
            "ns.system or 'A talk.'",
        ),
        lambda text: f" {text}",
    ),
    "headers that are not tokens": (
        _template(
            r"'<|asker|>\n' + m.content + eos_token + '\n'",
            r"'<|teller|>\n' + m.content + eos_token + '\n'",
            r"'<|teller|>\n'",
            r"'<|rules|>\n' + ns.system + eos_token + '\n' if ns.system",
        ),
        str,
    ),
    "headings and no stop token": (
        _template(
            r"'### Instruction:\n' + m.content + '\n\n'",
            r"'### Response:\n' + m.content + '\n\n'",
            r"'### Response:\n'",
            r"ns.system + '\n\n' if ns.system",
        ),
        lambda text: f"{text}\n\n",
    ),
    "numbered rounds": (
        _template(
            r"'[Round %d]\nQ: ' % ns.round + m.content + '\n'",
            r"'A%d: ' % (loop.index // 2) + m.content + eos_token",
            "'A%d:' % ns.round",
            r"ns.system + '\n' if ns.system",
        ),
        lambda text: f" {text}",
    ),
    "filters": (
        _template(
            r"m.role|upper ~ ': ' ~ m.content|replace('\n\n', '\n')|indent(2) ~ '\n'",
            r"m.role|upper ~ ': ' ~ m.content|replace('\n\n', '\n')|upper|indent(2) ~ eos_token",
            "'assistant:'|upper",
            r"ns.system|title ~ '\n' if ns.system",
        ),
        lambda text: " " + text.upper().replace("\n\n", "\n").replace("\n", "\n  "),
    ),
    "macros and blocks": (
        "{% macro turn(name) %}== {{ name }} ==\n{{ caller()|trim }}{{ eos_token }}\n{% endmacro %}"
        "{% set body %}{% for m in messages %}{% call turn(m.role|capitalize) %}"
        "{% filter replace('\\t', ' ') %} {{ m.content }} {% endfilter %}{% endcall %}{% endfor %}"
        "{% endset %}{{ body }}{{ '== Assistant ==\\n' if add_generation_prompt }}",
        str,
    ),
    "pairs of messages": (
        _SYSTEM + "{{ ns.system }}{% for q, a in ns.rest|batch(2, false) %}"
        "{{ '\\nHuman: {}\\nAI:'.format(q.content) }}{{ ' ' ~ a.content ~ eos_token if a }}{% endfor %}",
        lambda text: f" {text}",
    ),
    "a joined list": (
        "{% set ns = namespace(lines=[]) %}{% for m in messages %}"
        "{% set ns.lines = ns.lines + ['%s> %s%s'|format(m.role[0], m.content, eos_token)] %}{% endfor %}"
        "{{ (ns.lines + (['a>'] if add_generation_prompt else []))|join('\\n') }}",
        lambda text: f" {text}",
    ),
}
"""For each, the template, and what is generated before EOS for an answer with no space at its ends."""

_EACH_CALL = "{% for c in m.tool_calls or [] %}"
_TOOLS = "{{ '<|tools|>' + tools|tojson if tools }}"
AGENT_STYLES = {
    # Tools stand before the last question, and the system message only in a prompt. Ids have nine letters.
    "made_up_short_ids": (
        "{% set questions = messages|selectattr('role', '==', 'user')|list %}{% for m in messages %}"
        "{% if m.role == 'user' %}{{ '[TOOLS]' + tools|tojson if tools and m == questions[-1] }}[INST]"
        "{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}[/INST]{% elif m.tool_calls %}[CALLS]" + _EACH_CALL + "{% if c.id|length != 9 %}"
        "{{ raise_exception('Ids have nine characters.') }}{% endif %}"
        """{{ (c.function|tojson)[:-1] + ', "id": "' + c.id + '"}' }}{% endfor %}{{ eos_token }}"""
        "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% elif m.role == 'tool' %}"
        "{{ raise_exception('Ids have nine characters.') if m.tool_call_id|length != 9 }}"
        "[RESULT]{{ m.tool_call_id }} {{ m.content }}[/RESULT]{% endif %}{% endfor %}"
    ),
    # Reasoning is written only since the last plain answer, so never for such an answer itself.
    "made_up_empty_block": (
        "{% set ns = namespace(answered=-1) %}{% for m in messages %}"
        "{% if m.role == 'assistant' and not m.tool_calls %}{% set ns.answered = loop.index0 %}{% endif %}"
        "{% endfor %}" + _TOOLS + "{% for m in messages %}<|open|>{{ m.role }}<|body|>"
        "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content if loop.index0 > ns.answered }}</think>"
        "{% endif %}{{ m.content + '' }}" + _EACH_CALL + "<|call|>{{ c.function.name }}"
        "{{ c.function.arguments|tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
        "{{ '<|open|>assistant<|body|>' if add_generation_prompt }}"
    ),
    # The prompt always opens a block, which the turn has only if it has reasoning.
    "made_up_always_thinks": (
        _TOOLS + "{% for m in messages %}<|open|>{{ m.role }}\n"
        "{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' if m.reasoning_content }}{{ m.content }}"
        + _EACH_CALL
        + "<invoke {{ c.function.name }}>{% for k, v in c.function.arguments|items %}{{ k }}={{ v }}"
        "{% endfor %}</invoke>{% endfor %}{{ eos_token }}{% endfor %}"
        "{{ '<|open|>assistant\\n<think>\\n' if add_generation_prompt }}"
    ),
    # A variable with a name and values of its own asks for reasoning. A result is closed otherwise when last.
    "made_up_named_mode": (
        _TOOLS + "{% for m in messages %}<|open|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{{ m.tool_calls|tojson if m.tool_calls }}{{ '\\n' if m.role == 'tool' and not loop.last }}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n"
        "<think>{{ '</think>' if pace != 'slow' }}{% endif %}"
    ),
}
"""Habits of templates for agents that TRL's collection lacks."""
