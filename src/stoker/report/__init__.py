"""Findings as files and text."""
