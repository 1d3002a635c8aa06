"""What the suite counts, in which way, and beside whom."""

from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.common.volumes import Tissue
from bigcount.geometry import Shape, as_shape
from bigcount.text import show


@dataclass(frozen=True)
class Case:
    title: str
    tissue: Tissue
    repeats: int = 2
    workers: int | None = None  #: threads; by default one a core
    on_scheduler: bool = False  #: then the workers are processes of an outside scheduler
    device: str = "cpu"
    peers: dict[str, Shape] = field(default_factory=dict)  #: with the crop that each is run on
    is_revisited: bool = False  #: whether to add its dry run, and the same command again

    def cut_to(self, side: int) -> "Case":
        shape = as_shape(np.minimum(self.tissue.shape, side))
        crops = {name: as_shape(np.minimum(crop, shape)) for name, crop in self.peers.items()}
        title = self.title + f", cut to {show(shape)}" * (shape != self.tissue.shape)
        return replace(self, title=title, tissue=replace(self.tissue, shape=shape), peers=crops)


_SMALL, _DENSE, _LARGE = Tissue((128, 128, 128)), Tissue((512, 512, 512)), Tissue((1024, 1024, 1280))
_NETWORKS = {"stardist-pretrained": (32, 96, 96), "stardist-advised": (64, 128, 128), "cellpose": (1, 512, 512)}

CASES = {
    "dense": Case("512³", _DENSE, 3, peers={"watershed": _DENSE.shape, "dask-image": _DENSE.shape, **_NETWORKS}),
    "large": Case("Ten times 512³", _LARGE, peers={"watershed": (256, 512, 512)}, is_revisited=True),
    "small": Case("128³", _SMALL, 3, peers={"watershed": _SMALL.shape, "dask-image": _SMALL.shape}),
    "sparse": Case("512³, sparse", replace(_DENSE, fill=0.003)),
    "tiny-nuclei": Case("256³, nuclei of 5", Tissue((256, 256, 256), 5)),
    "large-nuclei": Case("512³, nuclei of 30", replace(_DENSE, diameter=30)),
    "anisotropic": Case("128 × 512², planes 4 pixels apart", Tissue((128, 512, 512), z_step=4)),
    "one-worker": Case("512³, one worker", _DENSE, workers=1),
    "two-workers": Case("512³, two workers", _DENSE, workers=2),
    "scheduler": Case("512³, two workers of a scheduler", _DENSE, workers=2, on_scheduler=True),
    "cuda": Case("512³, one GPU", _DENSE, 3, workers=1, device="cuda"),
    "cuda-large": Case("Ten times 512³, one GPU", _LARGE, 3, workers=1, device="cuda"),
}
