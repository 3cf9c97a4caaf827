"""The on-disk store: cached artifacts, locks, garbage collection and published models.

A fully cached run imports this package, so it imports scikit-learn, SciPy and Arrow only lazily.
It does not depend on Luigi.
"""
