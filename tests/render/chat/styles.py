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
