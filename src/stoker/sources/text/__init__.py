"""JSON Lines and text files, read by the position of each document."""
