"""Finding added tokens in text as tokenizers does, except that data cannot spell a guarded one."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokentint.tokenize.backends.spec import Added

_SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_SKIP_SPACES = re.compile(f"[{_SPACES}]*")
_WORD = re.compile(r"\w")

Part = tuple[int, int, int]
"""Start and end in characters, and the token's id or -1 for ordinary text."""


@dataclass
class Split:
    """A text cut at its added tokens. White space that a token strips is in no part."""

    parts: list[Part] = field(default_factory=list)
    quoted: bool = False
    """Whether data spelt a guarded token, which stayed text."""


class _Table:
    """Tokens by spelling. A regex of them all would take long to compile: models have thousands."""

    def __init__(self, tokens: list[Added]) -> None:
        self.tokens = {token.content: token for token in tokens}
        self.heads = re.compile("|".join(map(re.escape, sorted({spelling[:2] for spelling in self.tokens}))))
        lengths: dict[str, set[int]] = {}
        for spelling in self.tokens:
            lengths.setdefault(spelling[0], set()).add(len(spelling))
        self.lengths = {first: sorted(sizes, reverse=True) for first, sizes in lengths.items()}


class Matcher:
    """
    >>> matcher = Matcher([Added(7, "<e>", rstrip=True)], guarded=frozenset({"<e>"}))
    >>> matcher.split("a<e> b<e>", data=[5, 9])
    Split(parts=[(0, 1, -1), (1, 4, 7), (5, 9, -1)], quoted=True)
    """

    def __init__(self, tokens: Iterable[Added], guarded: frozenset[str]) -> None:
        tokens = list(tokens)
        rounds = ([token for token in tokens if token.normalized is late] for late in (False, True))
        self._tables = [_Table(each) for each in rounds if each]
        self._guarded = guarded

    def split(self, text: str, data: list[int]) -> Split:
        """`data` lists where each stretch of data starts and ends, in order."""
        found = Split()
        self._scan(0, text, 0, len(text), data, found)
        return found

    def _scan(self, round: int, text: str, start: int, stop: int, data: list[int], found: Split) -> None:
        """Take the leftmost longest matches of one table, and give the gaps to the next."""
        if start >= stop:
            return
        if round == len(self._tables):
            found.parts.append((start, stop, -1))
            return
        table = self._tables[round]
        done = look = start
        while head := table.heads.search(text, look, stop):
            at = head.start()
            look = at + 1
            for length in table.lengths[text[at]]:
                end = at + length
                if end > stop or (token := table.tokens.get(text[at:end])) is None:
                    continue
                if token.single_word and (
                    (at > start and _WORD.match(text, at - 1)) or _WORD.match(text, end, stop)
                ):
                    look = end
                    break
                if token.content in self._guarded and _overlaps(data, at, end):
                    found.quoted = True
                    continue
                gap_end = done + len(text[done:at].rstrip(_SPACES)) if token.lstrip else at
                self._scan(round + 1, text, done, gap_end, data, found)
                found.parts.append((at, end, token.id))
                done = look = end
                if token.rstrip and (spaces := _SKIP_SPACES.match(text, end, stop)):
                    done = spaces.end()
                break
        self._scan(round + 1, text, done, stop, data, found)


def _overlaps(edges: list[int], start: int, end: int) -> bool:
    after = bisect_right(edges, start)
    return after % 2 == 1 or (after < len(edges) and edges[after] < end)
