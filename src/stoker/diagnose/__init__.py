"""Pure functions from a run record to findings."""
