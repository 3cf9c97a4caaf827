"""Speed and quality benchmarks. Run `python -m benchmarks --help`.

`suites.py` lists the suites. A suite is a list of `ResultTable`, each of which prints as a table of
the manual. A speed table passes one `prepare_*` function per library to `harness.py`, which calls
each in a separate process and times the `Case` that it returns.

Libraries are imported lazily, so that each process loads only the ones that it uses.
"""
