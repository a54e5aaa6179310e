"""Compiled loops over arrays. Each releases the GIL and is cached on disk after its first use."""
