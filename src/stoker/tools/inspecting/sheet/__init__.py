"""The pictures on the page of `stoker inspect`."""
