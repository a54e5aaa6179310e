"""Worker processes, for work that holds the GIL. The training process is never forked.

It starts one fresh interpreter, the nursery, which imports the libraries once and forks each worker. A worker
unpacks its own copy of the pipeline from a parcel, and answers each request with a whole batch, which it
writes to an arena of shared memory. Nothing has a name, so the kernel reclaims it all however the run ends.
"""
