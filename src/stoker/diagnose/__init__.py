"""Pure functions from a run record to findings.

`timing/` divides each process's time into phases, and turns its stack samples into time by line. `run.py` arranges both
for `attribution/` and `rules/`, which `diagnosis.py` applies.
"""
