"""Warns a plain loop whose model ignores `visible_until` or `loss_weights`, as transformers' models do.

A loader never meets the model. So it watches one call, the next that any torch module gets, and warns only if
that call is certainly wrong. Its hooks remove themselves.
"""

import inspect
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from tokentint.batch.collating import Collator
from tokentint.core.columns import LOSS_WEIGHTS
from tokentint.plan import Pool
from tokentint.wording import warn

_MODELS = "transformers.modeling_utils"
_STOCK_ATTENTION = ("sdpa", "eager", "flex_attention", "flash_attention")

_waiting: list[Any] = []
"""The handle of the hook that waits for the next call, if there is one."""


def watch_next_model_call(collator: Collator, pool: Pool) -> None:
    """Only if the batches have either key. Imports nothing that the program has not imported."""
    has_either_key = collator.makes_forests or pool.is_weighted
    if not has_either_key or _waiting or _MODELS not in sys.modules:
        return
    import torch

    # torch warns that the hook will see the compiled wrapper too, which is just what it is for.
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
    _waiting.append(torch.nn.modules.module.register_module_forward_pre_hook(_before_call))


def _before_call(module: Any, _args: Any) -> None:
    """torch shows this hook no keywords. So it gives way to one on the module, which sees the same call."""
    import torch

    if torch.compiler.is_compiling() or not _waiting:
        return  # Compiled code depends on this hook, and would be compiled again without it.
    _waiting.pop().remove()
    stock_class = sys.modules[_MODELS].PreTrainedModel
    model = next((part for part in module.modules() if isinstance(part, stock_class)), None)
    if model is None:
        return

    def after_call(_module: Any, _args: Any, *keywords_and_output: Any) -> None:
        """After an error, torch leaves out the keywords."""
        handle.remove()
        if len(keywords_and_output) == 2 and not torch.compiler.is_compiling():
            _warn_of_ignored_keys(module, model, *keywords_and_output)

    handle = module.register_forward_hook(after_call, with_kwargs=True, always_call=True)


def _warn_of_ignored_keys(module: Any, model: Any, given: Mapping[str, Any], output: Any) -> None:
    """`module` may wrap the model, as PEFT's and DDP's do. Whatever names a key is trusted to heed it."""
    name = type(model).__name__
    named = {key for each in (module, model) for key in inspect.signature(each.forward).parameters}

    attention = str(getattr(model.config.get_text_config(), "_attn_implementation", None))
    if (
        attention.startswith(_STOCK_ATTENTION)
        and "visible_until" not in named
        and _has_unmasked_branches(given)
    ):
        warn(
            f"This batch has shared prefixes, and {name} ignores visible_until: its examples lose their "
            "context or see each other.\nCall tokentint.adapters.transformers.use_packed_attention(model) "
            "first, or use tokentint's trainers.",
            stacklevel=1,
        )

    def warn_of_weights(_gradient: Any) -> None:
        warn(
            f"This batch has loss_weights, and the loss of {name} ignores them.\nCompute the loss from the "
            "logits, or use tokentint's trainers.",
            stacklevel=1,
        )

    loss: Any = output.get("loss") if isinstance(output, Mapping) else None
    if LOSS_WEIGHTS.name in given.keys() - named and getattr(loss, "requires_grad", False):
        loss.register_hook(warn_of_weights)  # A loop that uses only the logits never sets this off.


def _has_unmasked_branches(given: Mapping[str, Any]) -> bool:
    """A branch starts where the positions go back, but not to 0."""
    positions: Any = given.get("position_ids")
    if given.get("attention_mask") is not None or getattr(positions, "ndim", 0) != 2:
        return False
    return bool(positions[:, 1:][positions.diff() <= 0].any())
