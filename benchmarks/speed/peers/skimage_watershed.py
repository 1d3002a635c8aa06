"""scikit-image's distance-transform watershed, as its gallery shows it, spread over processes.

Each task takes one piece, with no overlap and no merging. That favours the peer, which does no work at the seams.
"""

import itertools
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import zarr
from harness import arguments, centroids, report
from scipy import ndimage
from skimage import feature, filters, segmentation

_PIECE = (128, 512, 512)  # it takes 1.7 GiB


def segment(volume: zarr.Array, box: tuple[slice, ...], diameter: float) -> np.ndarray:
    image = ndimage.gaussian_filter(volume[box], 1, output=np.float32)
    mask = image > filters.threshold_otsu(image[::4, ::4, ::4])
    distance = ndimage.distance_transform_edt(mask)
    # A footprint spares peak_local_max its slow thinning; touching peaks become one marker instead.
    footprint = np.ones([int(diameter / 2) | 1] * 3, bool)
    at = feature.peak_local_max(distance, footprint=footprint, exclude_border=False)
    peaks = np.zeros(mask.shape, bool)
    peaks[*at.T] = True
    markers, _ = ndimage.label(peaks, np.ones((3, 3, 3)))
    segmentation.watershed(-distance, markers, mask=mask)
    return centroids(markers[*at.T], at) + [span.start for span in box]


def main() -> None:
    args = arguments(__doc__)
    spans = (
        [slice(start, min(start + side, size)) for start in range(0, size, side)]
        for size, side in zip(args.crop, _PIECE, strict=True)
    )
    boxes = list(itertools.product(*spans))

    def work() -> list[np.ndarray]:
        with ProcessPoolExecutor(args.cores) as pool:
            return list(pool.map(segment, itertools.repeat(args.volume), boxes, itertools.repeat(args.diameter)))

    report(args, work, ["scikit-image", "scipy"], np.concatenate)


if __name__ == "__main__":
    main()
