"""Grow cores to whole nuclei, measure them, and write the label volume."""
