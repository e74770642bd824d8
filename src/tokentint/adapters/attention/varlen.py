"""Attention with one call of PyTorch's `varlen_attn` for all branches. Tensors are as in `by_branch`."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from tokentint.adapters.attention.branches import Branches
from tokentint.adapters.attention.by_branch import BranchGroup, attend_by_branch
from tokentint.wording import warn

_DEVICES = ("cuda",)
_ROUNDING_STEPS = 4
"""The error allowed, in units of the precision's epsilon. Rounding alone gives less than one."""


def attend_at_once(
    group: BranchGroup, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Where keys outnumber queries, the kernel aligns the last with the last, just as a branch needs."""
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn(
        query.contiguous(),
        group.gather(key).contiguous(),
        group.gather(value).contiguous(),
        *group.edges,
        max(group.query_lengths),
        max(group.key_lengths),
        scale=scale,
        window_size=(-1 if group.window is None else group.window - 1, 0),
        enable_gqa=query.shape[1] != key.shape[1],
    )


def can_attend_at_once(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, windowed: bool) -> bool:
    """Whether the kernel runs on such tensors and is right. It is tried once for each kind."""
    if query.device.type not in _DEVICES or query.dtype not in (torch.float16, torch.bfloat16):
        return False
    shapes = tuple(tuple(states.shape[1:]) for states in (query, key, value))
    return _passes(query.device, query.dtype, shapes, windowed)


@functools.cache
def _passes(device: Any, dtype: Any, shapes: tuple[tuple[int, ...], ...], windowed: bool) -> bool:
    # A new thread is free of the caller's no_grad, autocast and gradient checkpointing.
    with ThreadPoolExecutor(1) as thread:
        trial = thread.submit(_relative_error, device, dtype, shapes, windowed)
    if (failure := trial.exception()) is not None:
        first_line = str(failure).strip().partition("\n")[0]
        fault = f"does not run ({type(failure).__name__}: {first_line})"
    elif not trial.result() <= _ROUNDING_STEPS * torch.finfo(dtype).eps:
        fault = f"differs from plain attention by {trial.result():.1%}"
    else:
        return True
    warn(
        f"On {device}, the varlen_attn of PyTorch {torch.__version__} {fault}. So attention runs example by "
        "example, which gives the right result more slowly.",
        stacklevel=2,
    )
    return False


def _relative_error(device: Any, dtype: Any, shapes: tuple[tuple[int, ...], ...], windowed: bool) -> float:
    """The worst among the output and the three gradients, against `attend_by_branch` in float32."""
    # A prefix with three branches, one of which forks again; then two examples that share nothing.
    lengths, visible_until = [150, 9, 20, 3, 140, 1, 5, 1], [323, 159, 322, 182, 322, 323, 328, 329]
    branches = Branches.of_forest(np.repeat(visible_until, lengths)[None])
    group = BranchGroup(branches, 6 if windowed else None, device)
    generator = torch.Generator().manual_seed(0)
    *inputs, gradient = (
        torch.randn(sum(lengths), *shape, generator=generator, device="cpu").to(device, dtype)
        for shape in (*shapes, (shapes[0][0], shapes[2][1]))
    )
    unusual_scale = 0.8 * shapes[0][1] ** -0.5

    def results(attend: Any, precision: Any) -> list[torch.Tensor]:
        leaves = [states.detach().to(precision).requires_grad_() for states in inputs]
        output = attend(group, *leaves, unusual_scale)
        return [output.detach(), *torch.autograd.grad(output, leaves, gradient.to(precision))]

    pairs = zip(results(attend_at_once, dtype), results(attend_by_branch, torch.float32), strict=True)
    return float(torch.stack([(fast.float() - plain).norm() / plain.norm() for fast, plain in pairs]).max())
