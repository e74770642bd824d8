"""The ids that each piece should get, from the reference libraries and plain loops, without the encoder.

A row is a list of (text or id, flags). Each library gives a text's tokens as (id, start, end) in characters.
"""

import base64
import re
from functools import cache
from itertools import accumulate

import sentencepiece
import tiktoken
import tokenizers

from tests.small_tokenizers import QWEN_PATTERN
from tests.tokenize.support import ours, source, theirs
from tokentint.core.spans import DATA, GENERATED


def with_places(text, ids, sizes):
    """Tokens that cover `text` with these sizes in bytes. One of no size stands on the next character."""
    char_at = [place for place, char in enumerate(text) for _ in char.encode()]
    ends = list(accumulate(sizes))
    assert ends[-1] == len(char_at)
    return [
        (id_, char_at[end - size], char_at[max(end - 1, end - size)] + 1)
        for id_, size, end in zip(ids, sizes, ends, strict=True)
    ]


class HuggingFace:
    def __init__(self, tokenizer):
        self.prefixed, self.bare = (tokenizers.Tokenizer.from_str(tokenizer.to_str()) for _ in range(2))
        self.prefixed.post_processor = self.bare.post_processor = None  # RoBERTa's trims the offsets.
        added = tokenizer.get_added_tokens_decoder()
        self.added = {id_: token.content for id_, token in added.items()}
        self.special = [token.content for token in added.values() if token.special]
        self.prefix_after_tokens = "Prepend" in repr(tokenizer.normalizer)
        if self.prefix_after_tokens:
            self.bare.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        elif isinstance(tokenizer.pre_tokenizer, tokenizers.pre_tokenizers.Metaspace):
            self.bare.pre_tokenizer.prepend_scheme = "never"

    def tokens(self, text, prefix, match_special):
        self.prefixed.encode_special_tokens = self.bare.encode_special_tokens = not match_special
        if not prefix and self.prefix_after_tokens and match_special:
            # Only the text before the first special token goes without.
            marker = re.search(any_of(self.special), text)
            cut = marker.start() if marker else len(text)
            return self._encode(self.bare, text[:cut], 0) + self._encode(self.prefixed, text[cut:], cut)
        return self._encode(self.prefixed if prefix else self.bare, text, 0)

    def _encode(self, tokenizer, text, shift):
        encoding, tokens = tokenizer.encode(text, add_special_tokens=False), []
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            spelling = self.added.get(id_)
            if spelling and spelling in text[start:end]:
                # An added token belongs where it is spelt, not where the spaces that it swallows are.
                start = text.index(spelling, start)
                end = start + len(spelling)
            tokens.append((id_, start + shift, end + shift))
        return tokens


class Tiktoken:
    prefix_after_tokens = False

    def __init__(self, path, special):
        lines = map(bytes.split, path.read_bytes().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        self.special = list(special)
        self.encoding = tiktoken.Encoding(
            path.name, pat_str=QWEN_PATTERN, mergeable_ranks=ranks, special_tokens=dict(special)
        )

    def tokens(self, text, prefix, match_special):
        ids = self.encoding.encode(
            text, allowed_special="all" if match_special else set(), disallowed_special=()
        )
        return with_places(text, ids, [len(token) for token in self.encoding.decode_tokens_bytes(ids)])


class SentencePiece:
    prefix_after_tokens = True
    special = ("<unk>", "<s>", "</s>")

    def __init__(self, path):
        self.prefixed = sentencepiece.SentencePieceProcessor(model_file=str(path))
        # A protocol buffer's later fields win. These bytes say: normalizer_spec { add_dummy_prefix: false }
        self.bare = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes() + b"\x1a\x02\x18\x00")

    def tokens(self, text, prefix, match_special):
        ids, sizes = [], []
        parts = re.split(f"({any_of(self.special)})", text) if match_special else [text]
        for number, part in enumerate(parts):
            if number % 2:
                ids.append(self.bare.piece_to_id(part))
                sizes.append(len(part))
            elif part:
                has_prefix = prefix or number > 0
                part_ids = (self.prefixed if has_prefix else self.bare).encode(part)
                part_sizes = [self._size(id_) for id_ in part_ids]
                if has_prefix:
                    part_sizes[0] -= 1
                ids, sizes = ids + part_ids, sizes + part_sizes
        return with_places(text.replace("▁", " "), ids, sizes)

    def _size(self, id_):
        return 1 if self.bare.is_byte(id_) else len(self.bare.id_to_piece(id_).replace("▁", " ").encode())


def any_of(spellings):
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))


@cache
def library(name):
    path = source(name)[0]
    if str(path).endswith(".tiktoken"):
        return Tiktoken(path, ours(name).special_tokens)
    if str(path).endswith(".model"):
        return SentencePiece(path)
    if str(path).endswith(".json"):
        return HuggingFace(tokenizers.Tokenizer.from_file(str(path)))
    if "deepseek" in name:
        return HuggingFace(tokenizers.Tokenizer.from_file(str(path / "tokenizer.json")))
    return HuggingFace(theirs(name).backend_tokenizer)


@cache
def special_pattern(name):
    return re.compile(any_of(library(name).special))


def stretches(row, split_at, bos_id, prefix_after_tokens):
    """The numbers of the pieces that are encoded together, and whether they get a prefix space."""
    groups, previous = [], None
    for number, (what, flags) in enumerate(row):
        if what == "":
            continue
        if previous is None or split_at == "pieces":
            groups.append(([number], True))
        else:
            earlier, earlier_flags = previous
            starts_answer = split_at == "generation" and flags & GENERATED and not earlier_flags & GENERATED
            follows_opening_bos = len(groups) == 1 and earlier == bos_id
            if starts_answer or isinstance(what, int) or isinstance(earlier, int):
                groups.append(([number], follows_opening_bos or (prefix_after_tokens and not starts_answer)))
            else:
                groups[-1][0].append(number)
        previous = what, flags
    return groups


def expected_ids(name, row, split_at="generation", allow_special=False):
    """The ids of each piece of one row.

    None where one stretch spells special tokens both in data and outside it, and only the latter may match:
    no library has a setting for that.
    """
    reference, ids = library(name), [[] for _ in row]
    for numbers, prefix in stretches(row, split_at, ours(name).bos_id, reference.prefix_after_tokens):
        if isinstance(row[numbers[0]][0], int):
            ids[numbers[0]].append(row[numbers[0]][0])
            continue
        text = "".join(row[number][0] for number in numbers)
        piece_at = [number for number in numbers for _ in row[number][0]]
        in_data = {
            any(row[number][1] & DATA for number in piece_at[match.start() : match.end()])
            for match in special_pattern(name).finditer(text)
        }
        if not allow_special and in_data == {True, False}:
            return None
        for id_, start, end in reference.tokens(text, prefix, allow_special or True not in in_data):
            # A token in several pieces goes to a generated one, then to data, then to the first.
            owner = max(piece_at[start:end], key=lambda n: (row[n][1] & GENERATED, row[n][1] & DATA, -n))
            ids[owner].append(id_)
    return ids
