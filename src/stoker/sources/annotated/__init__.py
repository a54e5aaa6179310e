"""Images with boxes, masks or keypoints: the layouts that hold them, and what all of those share."""
