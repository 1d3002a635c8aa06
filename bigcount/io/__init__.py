"""Volumes in, results out."""
