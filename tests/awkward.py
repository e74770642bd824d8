"""Text on which tokenizers tend to differ, as scraps and as Alpaca rows."""

import random

import numpy as np

FRAGMENTS = [
    *"aZ19 .,'-=<>|\n\t\r▁éßſİ中あ한ก😀½²٣",
    *"\x00\x04\x1c\x85\xa0\u0301\u180e\u200b\u200d\u2028\u3000\ufeff\ufffd",
    *["  ", "   ", "\n\n", "\r\n", "'s", "'LL", " the", "ing", "e\u0301", "2024", "Hello", "👩‍👧", "<think>"],
]

SENTENCES = [
    "The heron stood in the reeds, and the tide went out without it.",
    "the other ferry isn't running; they'll say it's the fog, but we've heard that before.",
    "DON'T PANIC: I'M SURE SHE'LL CALL.",
    "Hello! Hello?! Hello... is anyone listening?",
    "Pay 1,234,567.89 by 2031-02-03, or 0.5% more for each of the 365 days after.",
    "x=-1; y=-x**2  # two spaces before a comment",
    "def area(r):\n    if r < 0:\n        raise ValueError(r)\n\treturn 3.14159 * r * r\n",
    "1. Boil the water.\n2. Warm the pot.\n\n3. Wait   four   minutes.",
    "| tide | time |\n|---|---|\n| low | 06:40 |\r\n| high | 12:55 |",
    '{"name": "Åsa", "tags": ["a\\n", null], "url": "http://example.com/a_b?c=1#d"}',
    "### Response:\nThis heading is only quoted, as are {braces} and {{ these }}.",
    "Le cœur a ses raisons\xa0: « déjà vu », naïve cafe\u0301, Straße, İstanbul, ﬁne.",
    "今天下雨了，所以我们在家里喝茶。明天的天气会好吗？",
    "请把下面的3句话翻译成English，不要超过120个字。",
    "雨の日は、カフェで本を読みます。",
    "비가 오면 집에서 차를 마셔요.",
    "Дождь идёт с утра, и паром не ходит.",
    "المطر يهطل منذ ٣ ساعات",
    "ฝนตกทั้งวัน और बारिश रुकी नहीं",
    "Family: 👩‍👧, flag: 🇳🇴, thumb: 👍🏽, ½ + ² ≠ ∞ — “so” they said…",
    "A low block ▁ looks like a word marker, a\u200bzero-width space like nothing.",
    "----------------======== <b>bold</b> &amp; <|not a token|>",
]
EDGES = ["", "", "", "", " ", "  ", "\n", "\n\n", " \n", "\t", "\r\n", "\u3000"]


def awkward_texts(count, extra=()):
    draws = np.random.default_rng(0)
    fragments = [*FRAGMENTS, *extra]
    choices = (draws.integers(len(fragments), size=draws.integers(1, 12)) for _ in range(count))
    return ["".join(fragments[n] for n in choice) for choice in choices]


def awkward_rows(count=300):
    """Alpaca rows, no two alike, whose fields may start and end in white space. A third have an input."""
    draw = random.Random(0)

    def text(most):
        sentences = draw.choices(SENTENCES, k=draw.randint(1, most))
        return draw.choice(EDGES) + "".join(sentence + draw.choice(EDGES) for sentence in sentences)

    return [
        {"instruction": f"{text(2)}({number})", "input": "" if number % 3 else text(2), "output": text(5)}
        for number in range(count)
    ]
