"""Find the first layer of a bundle that goes wrong.

A layer is the part of the model that computes one of its tensors from those that a run has stored
before. `record` reads the manifest's list of them, `recording` takes a run's tensors and keeps them
in a folder, `replay` has the reference compute each layer again, and `check` judges the results.
"""
