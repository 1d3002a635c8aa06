"""Deformable registration: a B-spline for each section, all found at once."""
