"""Records how far a process has come and, once it stands still, where each of its threads is."""
