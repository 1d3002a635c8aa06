"""How right a count is: found nuclei against marked ones."""
