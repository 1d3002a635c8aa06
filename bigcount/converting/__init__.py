"""Copy volumes into a layout that suits reading in boxes: OME-Zarr to keep, or a scratch copy for one count."""
