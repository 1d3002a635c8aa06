"""The simulator: nuclei with exact truth, as a microscope would see them."""
