"""Pre-alignment: an affine for each section, from matches between pairs of images."""
