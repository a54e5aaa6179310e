"""Bytes to records and pixels. Errors describe the content; the caller adds the name of the file."""
