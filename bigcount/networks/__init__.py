"""The networks of the counting GAN, and their weight files."""
