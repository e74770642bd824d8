"""A branch's attention on a CPU with no mask: to all its ancestors, and causally to itself.

PyTorch's public function aligns a causal mask with the first key, where a branch needs the last, and a mask
of our own costs a fifth more time. Its CPU kernel also gives the logarithm of each softmax's denominator.
With those, two results merge exactly: if the ancestors' denominator is 3 and the branch's is 1, the output
is 3/4 of the first plus 1/4 of the second.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

_KERNEL = "_scaled_dot_product_flash_attention_for_cpu"
_FORWARD: Any = getattr(torch.ops.aten, _KERNEL, None)
_BACKWARD: Any = getattr(torch.ops.aten, f"{_KERNEL}_backward", None)


def can_attend_in_two_parts(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    suits = all(each.shape[-1] == query.shape[-1] and each.stride(-1) == 1 for each in (query, key, value))
    return suits and query.device.type == "cpu" and _kernel_is_as_expected()


@functools.cache
def _kernel_is_as_expected() -> bool:
    """The kernel is private, so any release of PyTorch may drop or change it. A mask then does the job."""
    # A new thread is free of the caller's no_grad, autocast and gradient checkpointing.
    with ThreadPoolExecutor(1) as thread:
        trial = thread.submit(_agrees_with_a_mask)
    return trial.exception() is None and trial.result()


def _agrees_with_a_mask() -> bool:
    """In the output and the three gradients, for a branch of 3 tokens with 4 ancestors."""
    options: dict[str, Any] = {"generator": torch.Generator(), "dtype": torch.float32, "device": "cpu"}
    states = [torch.randn(1, 2, tokens, 8, requires_grad=True, **options) for tokens in (3, 7, 7)]
    query, key, value = states
    is_seen = torch.ones(3, 7, dtype=torch.bool, device="cpu").tril(4)

    def with_gradients(output: torch.Tensor) -> list[torch.Tensor]:
        return [output, *torch.autograd.grad(output.square().sum(), states)]

    in_parts = with_gradients(TwoPartAttention.apply(query, key, value, 0.3))
    masked = with_gradients(scaled_dot_product_attention(query, key, value, is_seen, scale=0.3))
    return all(torch.allclose(*pair, atol=1e-4) for pair in zip(in_parts, masked, strict=True))


class TwoPartAttention(torch.autograd.Function):
    """Tensors are (1, heads, tokens, features). The last keys are the queries' own."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, scale: float | None) -> Any:
        (first, first_log), (second, second_log) = (
            _FORWARD(query, *part, scale=scale) for part in _parts(query, key, value)
        )
        whole_log = torch.logaddexp(first_log, second_log)
        share_of_second = (second_log - whole_log).exp().unsqueeze(-1)
        precise = whole_log.dtype
        output = torch.lerp(first.to(precise), second.to(precise), share_of_second).to(query.dtype)
        ctx.save_for_backward(query, key, value, output, whole_log)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        """Given the whole softmax's output and denominator, the kernel finds each part's gradients."""
        query, key, value, output, whole_log = ctx.saved_tensors
        gradient = gradient.contiguous()
        of_query, of_key, of_value = zip(
            *(
                _BACKWARD(gradient, query, part_key, part_value, output, whole_log, *options, scale=ctx.scale)
                for part_key, part_value, *options in _parts(query, key, value)
            ),
            strict=True,
        )
        return of_query[0] + of_query[1], torch.cat(of_key, 2), torch.cat(of_value, 2), None


def _parts(query: Any, key: Any, value: Any) -> list[tuple[Any, Any, float, bool]]:
    """For the ancestors and for the branch: the keys, the values, the dropout, and whether it is causal."""
    lengths = [key.shape[2] - query.shape[2], query.shape[2]]
    keys, values = key.split(lengths, 2), value.split(lengths, 2)
    return [(keys[0], values[0], 0.0, False), (keys[1], values[1], 0.0, True)]
