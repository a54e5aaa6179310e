"""A file descriptor that closes with its last reference."""

import os
import weakref


class Descriptor:
    """Worker processes are given the same open file."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.close = weakref.finalize(self, os.close, number)
        self.close.atexit = False  # threads may still be using it
