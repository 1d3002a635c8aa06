"""Training of the counting GAN on simulated volumes."""
