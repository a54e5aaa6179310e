"""`Dataset`, `Loader` and everything between them. Knows nothing of images or file formats."""
