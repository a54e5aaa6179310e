"""The results of the commands that look at data and not at a run."""
