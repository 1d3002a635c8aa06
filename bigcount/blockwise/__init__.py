"""Cut work into blocks and run it on dask. Nothing here knows of nuclei."""
