"""What `stoker inspect` does: read every sample, count what it holds, and draw some."""
