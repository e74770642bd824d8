"""Time to render one conversation, from 100 to 1,000 turns. Linear growth keeps the time per turn flat.

python benchmarks/chat_turns.py [TEMPLATE.jinja ...]
"""

import argparse
import time
from pathlib import Path

from tokentint.config.preparing import PrepareSettings
from tokentint.core.pieces import TokenizerFacts
from tokentint.core.records import MISSING, Records
from tokentint.render.chat.renderer import ChatRenderer
from tokentint.tokenize import load_tokenizer

TURNS = (100, 200, 400, 1000)
REPEATS = 3


def measure(facts: TokenizerFacts, template: str | None, turns: int) -> tuple[float, int]:
    """The least processor time of a few first renders, and the number of examples."""
    messages = []
    for turn in range(turns):
        messages += [{"role": "user", "content": f"tick {turn}"}, {"role": "assistant", "content": "tock"}]
    times = []
    for _ in range(REPEATS):
        # A new renderer has an empty cache.
        renderer = ChatRenderer(facts, PrepareSettings(chat_template=template))
        columns = {name: [messages if name == "messages" else MISSING] for name in renderer.columns}
        start = time.process_time()
        rendered = renderer.render(Records(1, columns, lambda _: ("", ""), lambda _: ["messages"]))
        times.append(time.process_time() - start)
        if rendered.problems:
            raise SystemExit(rendered.problems[0].message)
    return min(times), len(rendered.record)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="*", type=Path, help="by default, the tokenizer's own")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    facts = load_tokenizer(arguments.tokenizer).facts
    templates = {path.name: path.read_text(encoding="utf-8") for path in arguments.templates}
    print(f"{'template':40} {'turns':>6} {'examples':>9} {'ms':>8} {'µs a turn':>10}")
    for name, template in (templates or {arguments.tokenizer: None}).items():
        for turns in TURNS:
            seconds, examples = measure(facts, template, turns)
            print(f"{name:40} {turns:6} {examples:9} {seconds * 1e3:8.1f} {seconds * 1e6 / turns:10.0f}")


if __name__ == "__main__":
    main()
