"""From a volume to a table of nuclei."""
