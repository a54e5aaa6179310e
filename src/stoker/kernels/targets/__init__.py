"""Kernels that move masks, boxes and keypoints, and draw the outlines of objects."""
