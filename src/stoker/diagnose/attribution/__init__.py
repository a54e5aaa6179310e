"""Blames time on a line, says what that line was for, and settles rival claims to it."""
