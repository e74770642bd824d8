"""Prepared data in the form that a trainer or a file format wants.

Each trainer has a module of its own, which alone imports its library: `torch`, `transformers`, `trl`,
`lightning` and `litgpt`. docs/training.md shows them all.

The other modules are parts of those:

trainer_mixin         what makes a trainer of transformers or TRL train on a store
trainer_batches       a trainer's training batches, dealt to its ranks and resumed
preferences           what makes DPOTrainer train on pairs, padded or packed
trainer_loss          a trainer's loss, as a weighted mean over trained tokens; `losses` has its parts
trainer_settings      checks of a trainer's arguments and data sets
resuming              the loader's place, kept in a trainer's checkpoint
checkpoint_settings   the chat template and stop tokens that a checkpoint is saved with
attention             attention for packed rows and shared prefixes, and adapting a model to it
packing_check         whether a model keeps packed examples apart
model_inputs          which keys of a batch a model is given
"""

from tokentint.exports.exporting import Export, export

__all__ = ["Export", "export"]
