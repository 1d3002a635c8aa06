"""The network of Cellpose 3's nuclei model alone, with random weights, plane by plane.

That favours the peer: it leaves out following the flows and stitching the planes, and ``do_3D`` would run the network
along all three axes. Cellpose 4 has a far larger network.
"""

from cellpose.models import CellposeModel
from harness import arguments, report


def main() -> None:
    args = arguments(__doc__)
    model = CellposeModel(pretrained_model=False, diam_mean=17)

    def work(box: tuple[slice, ...] = args.box) -> list[object]:
        options = {"channels": [0, 0], "diameter": args.diameter, "compute_masks": False, "resample": False}
        return [model.eval(plane, **options) for plane in args.volume[box]]

    work((slice(1), slice(64), slice(64)))  # the first call is slower
    report(args, work, ["cellpose", "torch"])


if __name__ == "__main__":
    main()
