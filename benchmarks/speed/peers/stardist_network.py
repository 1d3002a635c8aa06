"""The network of StarDist 3D alone, with random weights, on one tile.

That favours the peer: it leaves out the overlap of tiles, and the suppression and drawing of polyhedra.
"""

from csbdeep.utils import normalize
from harness import arguments, report
from stardist.models import Config3D, StarDist3D

_VARIANTS = {
    "pretrained": {"backbone": "resnet", "grid": (1, 2, 2), "anisotropy": (2, 1, 1)},  # the shape of its 3D_demo
    "advised": {"grid": (2, 2, 2)},  # what its training example makes for isotropic voxels
}


def main() -> None:
    args = arguments(__doc__, *_VARIANTS)
    model = StarDist3D(Config3D(n_rays=96, **_VARIANTS[args.variant]), basedir=None)

    def work() -> object:
        return model.predict(normalize(args.volume[args.box], 1, 99.8))

    work()  # TensorFlow builds its graph in the first call
    report(args, work, ["stardist", "tensorflow-cpu"])


if __name__ == "__main__":
    main()
