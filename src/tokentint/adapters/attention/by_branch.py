"""Attention with one call for each branch, on any device. Tensors are (tokens, heads, features)."""

from functools import cached_property
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from tokentint.adapters.attention.branches import Branches
from tokentint.adapters.attention.two_parts import TwoPartAttention, can_attend_in_two_parts
from tokentint.core.arrays import offsets_of

_BLOCK = 256
"""Queries that need a mask go this many at a time, so that few of the scores computed are masked ones."""


class BranchGroup:
    """Consecutive branches, with the tensors that all layers need for them on one device."""

    def __init__(self, branches: Branches, window: int | None, device: Any) -> None:
        self.branches, self.window, self.device = branches.within(window), window, device
        self.query_lengths: list[int] = self.branches.lengths.tolist()
        self.key_lengths: list[int] = self.branches.key_lengths.tolist()
        self._masks: dict[tuple[Any, ...], torch.Tensor] = {}

    @cached_property
    def edges(self) -> list[torch.Tensor]:
        """Where each branch starts among the queries, and among the gathered keys."""
        both = self.branches.lengths, self.branches.key_lengths
        return [torch.from_numpy(offsets_of(lengths)).to(self.device, torch.int32) for lengths in both]

    @cached_property
    def _key_places(self) -> torch.Tensor:
        return torch.from_numpy(self.branches.key_places()).to(self.device)

    def gather(self, states: torch.Tensor) -> torch.Tensor:
        """From the whole batch's keys or values, those of each branch: its ancestors', and then its own."""
        if self.key_lengths == self.query_lengths:
            return states.narrow(0, int(self.branches.starts[0]), sum(self.key_lengths))
        # A prefix's gradient is a sum over all its branches, which half precision would round away.
        precise = states.to(torch.promote_types(states.dtype, torch.float32))
        return precise.index_select(0, self._key_places).to(states.dtype)

    def mask(self, queries: int, keys: int, dtype: Any) -> torch.Tensor:
        """What to add to the scores, where the last query belongs to the last key."""
        # On a CPU every mask is a view of the largest. A GPU's kernels need each to be aligned in memory.
        shape = (_BLOCK, self._most_keys) if self.device.type == "cpu" else (queries, keys)
        if (shape, dtype) not in self._masks:
            last_seen = torch.arange(shape[1] - shape[0], shape[1], device=self.device)[:, None]
            places = torch.arange(shape[1], device=self.device)
            hidden = places > last_seen
            if self.window is not None:
                hidden |= places <= last_seen - self.window
            zeros = torch.zeros(shape, dtype=dtype, device=self.device)
            self._masks[shape, dtype] = zeros.masked_fill_(hidden, -torch.inf)
        return self._masks[shape, dtype][-queries:, -keys:]

    @cached_property
    def _most_keys(self) -> int:
        return max(self.key_lengths) if self.window is None else self.window + _BLOCK


def attend_by_branch(
    group: BranchGroup,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float | None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """`query` is the group's alone. `key` and `value` are the whole batch's, and may have fewer heads."""
    repeats = query.shape[1] // key.shape[1]
    # The gradient of one split is one tensor, where that of each slice would be as large as the batch.
    queries = query.split(group.query_lengths)
    keys, values = (group.gather(states).split(group.key_lengths) for states in (key, value))
    outputs = []
    for branch_query, *states in zip(queries, keys, values, strict=True):
        branch_key, branch_value = (_heads_first(each, repeats) for each in states)
        outputs += _attend(group, _heads_first(branch_query), branch_key, branch_value, scale, dropout)
    return torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs])


def _heads_first(states: torch.Tensor, repeats: int = 1) -> torch.Tensor:
    states = states.transpose(0, 1)
    if repeats > 1:
        states = states.unsqueeze(1).expand(-1, repeats, -1, -1).flatten(0, 1)
    return states.unsqueeze(0)


def _attend(
    group: BranchGroup,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float | None,
    dropout: float,
) -> list[torch.Tensor]:
    """One branch's output, in blocks. Here tensors are (1, heads, tokens, features)."""
    options: dict[str, Any] = {"scale": scale, "dropout_p": dropout}
    ancestors, window = key.shape[2] - query.shape[2], group.window or key.shape[2]
    if not ancestors and query.shape[2] <= window:
        return [scaled_dot_product_attention(query, key, value, is_causal=True, **options)]
    if key.shape[2] <= window and not dropout and can_attend_in_two_parts(query, key, value):
        return [TwoPartAttention.apply(query, key, value, scale)]
    outputs, end = [], ancestors
    for block in query.split(_BLOCK, dim=2):
        start, end = max(end - window + 1, 0), end + block.shape[2]
        mask = group.mask(block.shape[2], end - start, query.dtype)
        seen = key[:, :, start:end], value[:, :, start:end]
        outputs.append(scaled_dot_product_attention(block, *seen, attn_mask=mask, **options))
    return outputs
