"""Whether a model keeps the examples of a packed row apart. Some do not, and raise no error."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tokentint.adapters.model_inputs import ModelInputs
from tokentint.batch import Collator
from tokentint.core.spans import Layout
from tokentint.errors import SettingError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_BEFORE, _PROBED = 17, 7
"""The lengths of the two examples in the row."""
_FULL_PRECISION_PARAMETERS = 2e9


@dataclass(frozen=True)
class PackingCheck:
    """What `check_packing` found. See there for an example.

    Both measures are relative to the effect of changing an example's own first tokens, and NaN if unknown.
    So a `leak` of 0.3 says that the neighbour matters 30% as much as those tokens do.
    """

    safe: bool
    explanation: str
    leak: float
    """How far an example's predictions move when the example before it changes."""
    difference: float
    """How far they are from the predictions for the example alone."""


def check_packing(model: "str | PreTrainedModel") -> PackingCheck:
    """Run a causal language model, or the one of this name, on packed and unpacked rows.

    A loaded model is tried as it is, with its device, precision and kind of attention.

        check = check_packing("distilbert/distilgpt2")
        if not check.safe:
            print(check.explanation)
    """
    loaded = _load(model) if isinstance(model, str) else model
    name = model if isinstance(model, str) else type(model).__name__
    if getattr(loaded.config, "is_encoder_decoder", False):
        raise _not_causal(name)
    inputs_of = ModelInputs.of(loaded.forward)
    return probe(loaded, name, loaded.get_input_embeddings().num_embeddings, loaded.device, inputs_of)


def probe(
    model: Any, name: str, vocab_size: int, device: Any, inputs_of: ModelInputs, autocast: bool = False
) -> PackingCheck:
    """The check itself. The model may be wrapped for a distributed run, if every rank calls this."""
    import torch

    ids = np.random.default_rng(0).integers(vocab_size // 100, max(vocab_size // 4, 8), (3, _BEFORE))
    before, other, example = ids[0], ids[1], ids[2, :_PROBED]
    changed = np.concatenate([other[:2], example[2:]])
    predict = functools.partial(_predict, model, device, inputs_of)
    with torch.no_grad(), _evaluating(model):
        alone = predict(example)
        try:
            packed = predict(before, example)
        except (TypeError, ValueError, NotImplementedError) as error:
            first_line = str(error).partition("\n")[0].rstrip(".")
            return _unsafe(name, f"it refuses packed rows ({first_line})", math.nan, math.nan)
        # Random weights barely heed their context, so no absolute threshold could tell a leak from none.
        context = max(_distance(predict(changed)[2:], alone[2:]), 1e-30)
        noise = _distance(predict(before, example), packed) / context
        leak = _distance(predict(other, example), packed) / context
        difference = _distance(packed, alone) / context

    exact = not autocast and all(weights.dtype == torch.float32 for weights in model.parameters())
    # In half precision, rounding alone parts rows of different widths. Rows of one width stay equal.
    tolerance = max(0.01 if exact else 0.1, 4 * noise)
    if not np.isfinite([leak, difference]).all():
        fault = "its predictions are not finite numbers"
    elif leak > tolerance:
        fault = (
            "an example's predictions change with the example before it in the row, "
            f"by {leak:.0%} of the effect of its own first tokens"
        )
    elif exact and difference > tolerance:
        fault = "an example's predictions in a packed row differ from those for the example alone"
    else:
        also = ", and equal those for it alone" if exact else ""
        finding = f"do not depend on the example before it{also}"
        explanation = f"Packing is safe for {name}: an example's predictions {finding}."
        return PackingCheck(True, explanation, leak, difference)
    return _unsafe(name, fault, leak, difference)


def _unsafe(name: str, fault: str, leak: float, difference: float) -> PackingCheck:
    explanation = (
        f"Packing is not safe for {name}: {fault}.\n"
        "Leave out pack, and save padding with group_by_length or max_tokens."
    )
    return PackingCheck(False, explanation, leak, difference)


def _predict(model: Any, device: Any, inputs_of: ModelInputs, *row: Any) -> Any:
    """Log probabilities at each token of the row's last example, from the very batch that a loader gives."""
    width = sum(map(len, row)) if len(row) > 1 else None
    collate = Collator(Layout("generate", ("template",)), pad_id=0, tensors="pt", pack_width=width)
    batch = inputs_of(collate([[{"input_ids": ids, "colors": np.zeros_like(ids)} for ids in row]]))
    outputs = model(**{k: v.to(device) if hasattr(v, "to") else v for k, v in batch.items()})
    if isinstance(outputs, dict):
        outputs = outputs.get("logits")
    for logits in outputs if isinstance(outputs, tuple) else [outputs]:
        if getattr(logits, "ndim", 0) == 3:
            return logits[0, -len(row[-1]) :].float().log_softmax(-1).clamp(min=-1e4)
    fault = "The model gives no logits for each token, so packing cannot be checked."
    raise SettingError(f"{fault}\nUse a causal language model, or give the trainer check_model=False.")


def _distance(ours: Any, theirs: Any) -> float:
    return float((ours - theirs).square().mean().sqrt())


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _load(name: str) -> Any:
    try:
        import torch  # noqa: F401
        from transformers import AutoConfig, AutoModelForCausalLM
    except ImportError:
        raise SettingError(
            "Running a model needs torch and transformers. Install them with: pip install torch transformers",
            code="missing_package",
            package="transformers",
        ) from None
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        masked = any(kind.endswith("ForMaskedLM") for kind in config.architectures or ())
        model = None
        if not (config.is_encoder_decoder or masked):
            model = AutoModelForCausalLM.from_pretrained(name, config=config, trust_remote_code=False)
    except Exception as error:  # The hub, the weights' readers and transformers each have their own.
        cause = str(error).strip().partition("\n")[0]
        raise SettingError(
            f"The model {name} cannot be loaded: {cause}\n"
            "Give a causal language model's hub name or folder. A gated one needs HF_TOKEN.",
            code="cannot_load_model",
            model=name,
        ) from error
    if model is None:
        raise _not_causal(name)
    return model.float() if model.num_parameters() < _FULL_PRECISION_PARAMETERS else model


def _not_causal(name: str) -> SettingError:
    fault = f"{name} is not a causal language model, and only those take packed rows."
    return SettingError(f"{fault}\nSave padding with group_by_length or max_tokens.")
