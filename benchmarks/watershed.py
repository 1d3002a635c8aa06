"""The peer: scikit-image's distance-transform watershed, as its gallery shows it, spread over processes.

Each process takes one slab, with no overlap and no merging. That favours the peer: it uses all cores
perfectly, and does no work at the seams.
"""

import argparse
import itertools
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import zarr
from scipy import ndimage
from skimage import feature, filters, segmentation


def count_slab(path: str, first: int, last: int, diameter: float) -> int:
    image = ndimage.gaussian_filter(zarr.open_array(path, mode="r")[first:last], 1, output=np.float32)
    mask = image > filters.threshold_otsu(image[::4, ::4, ::4])
    distance = ndimage.distance_transform_edt(mask)
    # A footprint spares peak_local_max its slow thinning; touching peaks become one marker instead.
    footprint = np.ones([int(diameter / 2) | 1] * 3, bool)
    peaks = np.zeros(mask.shape, bool)
    peaks[*feature.peak_local_max(distance, footprint=footprint, exclude_border=False).T] = True
    markers, count = ndimage.label(peaks, np.ones((3, 3, 3)))
    segmentation.watershed(-distance, markers, mask=mask)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--diameter", type=float, required=True)
    parser.add_argument("--workers", type=int, required=True)
    args = parser.parse_args()
    depth = zarr.open_array(args.path, mode="r").shape[0]
    edges = [*range(0, depth, min(128, -(-depth // args.workers))), depth]
    with ProcessPoolExecutor(args.workers) as pool:
        slabs = [pool.submit(count_slab, args.path, *span, args.diameter) for span in itertools.pairwise(edges)]
    print(sum(slab.result() for slab in slabs), "nuclei")


if __name__ == "__main__":
    main()
