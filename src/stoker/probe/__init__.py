"""Runs inside the user's process: framework hooks, the stack sampler and system counters.

It imports only the standard library, draws from no random generator, and never lets its own errors out.
"""
