"""What is said about a run while it goes."""
