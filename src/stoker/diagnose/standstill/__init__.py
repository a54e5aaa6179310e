"""Says who waits for whom in a run that has stopped moving, and whether that is a hang."""
