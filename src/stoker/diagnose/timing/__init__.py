"""Divides a process's time among phases, steps, lines and operators."""
