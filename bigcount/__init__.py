"""Count the nuclei in 3D fluorescence volumes of any size. Start with ``count``; ``load`` opens what it wrote."""

import logging as _logging

import lazy_loader as _lazy_loader

__version__ = "0.1.0"
# The public names are listed in __init__.pyi. dask and torch take seconds to import, so each waits until it is used.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
_logging.getLogger(__name__).addHandler(_logging.NullHandler())
