"""Which examples, cut how, fill which row of which step. All of it comes from lengths and spans."""

from tokentint.plan.fitted import Fit, describe, fit
from tokentint.plan.mixing import Mix, mix
from tokentint.plan.pool import Pool

__all__ = ["Fit", "Mix", "Pool", "describe", "fit", "mix"]
