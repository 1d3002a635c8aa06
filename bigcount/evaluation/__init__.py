"""Score found nuclei against marked ones."""
