"""Files and Python objects to `Sequences`."""
