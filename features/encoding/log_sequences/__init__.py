"""Sequences that are built from the logs: their tables, the lookup in them, and the items that a caller passes."""
