"""Recognise what a path holds and present it as samples. One module for each layout."""
