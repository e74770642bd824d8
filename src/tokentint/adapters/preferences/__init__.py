"""The parts of `DPOTrainer`. Every loss and metric is computed by TRL's own code.

padded       pairs with a row for each side: training without `pack`, and all evaluation
packed       training on the loader's packed pairs
scoring      runs a model on packed pairs, and gives TRL the scores with a row for each side
uneven       metrics of batches and ranks that have different numbers of pairs
checkpoints  what cannot be right after resuming
unpackable   models and settings that cannot be right on packed pairs
"""
