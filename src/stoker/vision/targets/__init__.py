"""The fields that move with an image: masks, boxes, keypoints and further images."""
