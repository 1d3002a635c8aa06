"""Find each section's transform.

Within this package, positions are (y, x) in pixels from an image's top left *corner*, so that they scale with it.
An affine map is a 3 × 3 matrix that takes positions in the frame being filled to the image being sampled.
"""
