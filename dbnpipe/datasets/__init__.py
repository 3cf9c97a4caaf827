"""Locating, reading, storing and splitting datasets, and writing output files.

A `Source` names a catalog dataset or some files. `open_training_source` turns it into a `Stream`
of row blocks, `write_dataset` stores those as .npy files, and `MemmapDataset` maps them again.

A fully cached run imports `catalog`, `discovery`, `formats` and `sources`, so these must not
import NumPy, SciPy, Arrow or scikit-learn.
"""
