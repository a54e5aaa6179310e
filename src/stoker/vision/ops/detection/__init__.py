"""The operators of the recipes for detection and segmentation."""
