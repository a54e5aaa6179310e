"""Listing and reading bytes, and the cache folder."""
