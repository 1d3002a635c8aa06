"""The simulator: nuclei with exact truth, as a microscope would see them.

``scene.simulate`` places and draws ``nuclei``, adds a ``stain``, and images it through ``optics``.
"""
