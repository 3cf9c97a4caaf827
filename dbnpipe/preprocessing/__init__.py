"""The fitted transformations between raw rows and a model's first layer.

`Preprocessor` encodes columns (`ColumnEncoder`), scales them (`Scaler`), and optionally whitens
them (`Whitener`). For a Boltzmann machine, `VisibleEncoder` then maps the result to visible states.
"""
