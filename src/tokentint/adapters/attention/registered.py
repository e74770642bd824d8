"""The attention and mask functions that transformers calls. Anything but a packed batch goes to its `sdpa`.

A batch's branches travel from `adapting`'s hook to the mask function in `CURRENT`, and from there to each
layer in place of its mask. So they reach layers that are given no keywords, and gradient checkpointing keeps
them for its second pass.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tokentint.adapters.attention.branches import Branches
from tokentint.adapters.attention.by_branch import BranchGroup, attend_by_branch
from tokentint.adapters.attention.varlen import attend_at_once, can_attend_at_once
from tokentint.errors import SettingError
from tokentint.wording import option

NAME, DEFAULT = "tokentint_sdpa", "sdpa"

_Function = TypeVar("_Function")

_KEYS_PER_TOKEN = 4
"""A prefix is gathered once for each of its branches. This bounds the memory for that."""
_NOT_COMPUTED = {
    "softcap": "a soft cap",
    "s_aux": "sinks",
    "sinks": "sinks",
    "position_bias": "a position bias",
    "indices": "a sparse choice of keys",
    "block_indices": "a sparse choice of keys",
}
"""What a layer may ask of its attention function, by keyword."""


def not_compiled(function: _Function) -> _Function:
    """Branches differ from batch to batch, so `torch.compile` would compile such code again each time."""
    return cast(_Function, torch.compiler.disable(function))


def cannot_share(model: str, reason: str) -> SettingError:
    way_out = f"Leave out {option('share_prefixes')}"
    if "attn_implementation" in reason:
        way_out += ", or load the model without attn_implementation"
    fault = f"{model} cannot train on shared prefixes: {reason}."
    return SettingError(f"{fault}\n{way_out}.", code="sharing_not_safe", model=model, reason=reason)


@dataclass
class PackedCall:
    """One forward pass on a packed batch."""

    model_name: str
    shape: tuple[int, ...]
    branches: Branches
    layers_served: int = 0

    def refuse_if_shared(self, reason: str) -> None:
        """transformers' own mask keeps plain packed examples apart, but hides a prefix from its branches."""
        if self.branches.share_prefixes:
            raise cannot_share(self.model_name, reason)


CURRENT: ContextVar[PackedCall | None] = ContextVar("packed_call", default=None)


class BranchMask:
    """Stands for the mask of all layers of one kind, such as those with a sliding window."""

    def __init__(self, call: PackedCall, request: dict[str, Any]) -> None:
        self.call, self._request = call, request
        self._groups: dict[Any, list[BranchGroup]] = {}

    @cached_property
    def dense(self) -> Any:
        return ALL_MASK_ATTENTION_FUNCTIONS[DEFAULT](**self._request)

    def groups(self, device: Any) -> list[BranchGroup]:
        if device not in self._groups:
            window = self._request.get("local_size")
            branches = self.call.branches.within(window)
            groups = branches.groups(_KEYS_PER_TOKEN * int(branches.lengths.sum()))
            self._groups[device] = [BranchGroup(group, window, device) for group in groups]
        return self._groups[device]


@not_compiled
def make_mask(**request: Any) -> Any:
    call = CURRENT.get()
    if call is not None:
        if (reason := _why_not_by_branch(call, request)) is None:
            return BranchMask(call, request)
        call.refuse_if_shared(reason)
    return ALL_MASK_ATTENTION_FUNCTIONS[DEFAULT](**request)


def _why_not_by_branch(call: PackedCall, request: dict[str, Any]) -> str | None:
    rows, width, window = request["batch_size"], request["q_length"], request.get("local_size")
    if (rows, width) != call.shape or request["kv_length"] != width:
        return "it attends to tokens that are not in the batch"
    if (padding := request.get("attention_mask")) is not None and not padding.all():
        return "it makes a padding mask of its own"
    if window is not None and window == getattr(request.get("config"), "attention_chunk_size", None):
        return "it attends in chunks"
    if request.get("use_vmap"):
        return "it adds a pattern of its own to the causal mask"
    row = torch.arange(rows, device=request["device"])[:, None]
    place = torch.arange(width - 1, device=request["device"])[None]
    if request["mask_function"](row, 0, place, place + 1).any():
        return "its tokens attend to later ones"
    return None


def attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *more: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Takes (rows, heads, tokens, features), and gives (rows, tokens, heads, features)."""
    if isinstance(attention_mask, BranchMask):
        unusual = [name for keyword, name in _NOT_COMPUTED.items() if options.get(keyword) is not None]
        if more or key.shape[2] != query.shape[2]:
            unusual.append("inputs of its own")
        if not unusual:
            scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
            return _attend_packed(attention_mask, query, key, value, scale, dropout), None
        attention_mask.call.refuse_if_shared(f"its attention has {unusual[0]}")
        attention_mask = attention_mask.dense
    output: tuple[torch.Tensor, None] = ALL_ATTENTION_FUNCTIONS[DEFAULT](
        module, query, key, value, attention_mask, *more, **options
    )
    return output


@not_compiled
def _attend_packed(
    mask: BranchMask, query: Any, key: Any, value: Any, scale: float | None, dropout: float
) -> torch.Tensor:
    mask.call.layers_served += 1
    device, dtype = query.device, query.dtype
    if torch.is_autocast_enabled(device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device.type)
    query, key, value = (states.transpose(1, 2).flatten(0, 1).to(dtype) for states in (query, key, value))
    groups = mask.groups(device)
    at_once = not dropout and can_attend_at_once(query, key, value, groups[0].window is not None)

    def attend_group(group: BranchGroup, *states: Any) -> torch.Tensor:
        if at_once:
            return attend_at_once(group, states[0], states[1], states[2], scale)
        return attend_by_branch(group, states[0], states[1], states[2], scale, dropout)

    if len(groups) == 1:
        output = attend_group(groups[0], query, key, value)
    else:
        # Too many gathered keys to keep: the backward pass gathers them again, a group at a time.
        queries = query.split([sum(group.query_lengths) for group in groups])
        parts = zip(groups, queries, strict=True)
        output = torch.cat(
            [checkpoint(attend_group, *part, key, value, use_reentrant=False) for part in parts]
        )
    return output.unflatten(0, mask.call.shape)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
