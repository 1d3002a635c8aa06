"""Measure counted nuclei: grow them to labels, take their properties, and assign them to regions."""
