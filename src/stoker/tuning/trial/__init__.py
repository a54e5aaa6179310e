"""One start of the script: kept from the user's files, led from step to step, and stopped before it finishes."""
