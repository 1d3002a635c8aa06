"""The networks of both GANs, their weight files, and the code that runs a counter."""
