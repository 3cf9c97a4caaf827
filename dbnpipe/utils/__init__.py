"""Helpers for files and for arrays that may not fit in memory."""
