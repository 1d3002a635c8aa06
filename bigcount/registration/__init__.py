"""Rebuild a volume from serial sections, by Feuerstein et al.'s simultaneous deformable registration."""
