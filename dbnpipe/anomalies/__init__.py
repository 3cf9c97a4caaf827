"""The two terms of an anomaly score: values that are unusual alone, and unusual together."""
