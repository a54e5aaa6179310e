"""The run record: what was measured during a run, and how it is written and read."""
