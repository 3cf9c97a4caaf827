"""Scheduled retraining: what is trained, and whether it replaces the published model.

`promotion` holds the policy. It calls `export_checks` before training and `model_checks` after it.
With unchanged inputs, a run imports only the modules that load NumPy lazily, such as `promotion`.
"""
