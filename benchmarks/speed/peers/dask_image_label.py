"""dask-image: smooth, threshold by Otsu's method, and label the connected components, on dask's threads."""

import dask.array as da
import numpy as np
from dask_image import ndfilters, ndmeasure
from harness import arguments, centroids, report
from skimage.filters import threshold_otsu

_CHUNK = 256  # dask advises chunks of tens of megabytes, that are multiples of the stored ones


def main() -> None:
    args = arguments(__doc__)

    def work() -> np.ndarray:
        image = da.from_array(args.volume, _CHUNK)[args.box].astype(np.float32)
        level = threshold_otsu(ndfilters.gaussian_filter(image[:128, :128, :128], 1).compute())
        labels, _ = ndmeasure.label(ndfilters.gaussian_filter(image, 1) > level)
        return labels.compute(num_workers=args.cores)

    def centres(labels: np.ndarray) -> np.ndarray:
        # ndmeasure.center_of_mass makes a task for each label, and would take far longer than the labelling.
        sample = labels[::2, ::2, ::2]
        return centroids(sample[sample > 0], 2 * np.argwhere(sample))

    report(args, work, ["dask-image", "dask", "scipy"], centres)


if __name__ == "__main__":
    main()
