"""The machine and the job that this process belongs to."""
