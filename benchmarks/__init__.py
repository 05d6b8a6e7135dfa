"""Tunewright beside its peers. `rows.py` has the table of what is measured, and is the place to start reading."""
