"""The SpCycleGAN's generator of images (the paper's model C): what it is shown, how it paints, and its file."""

from __future__ import annotations

import copy
import math
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bigcount.geometry import Shape, as_shape
from bigcount.networks.model import Intensity, not_usable, read_tensors, write_tensors
from bigcount.networks.spcyclegan import ResNet, Size
from bigcount.resample import Resampling, regrid
from bigcount.synthetic.fields import Field, blur, log_uniform
from bigcount.synthetic.optics import Optics, photograph
from bigcount.synthetic.placement import Packing, place_up_to
from bigcount.synthetic.shapes import Nuclei, draw
from bigcount.synthetic.stain import Stain, stain
from bigcount.training.subvolumes import Specimen

KIND = "SpCycleGAN"


def nuclei_like(rng: np.random.Generator, shape: Shape, specimen: Specimen) -> Nuclei:
    """Draw nuclei about as many and as crowded as the specimen's."""
    packing = Packing(
        fill=specimen.fill * rng.uniform(0.8, 1.3),
        separation=rng.uniform(0.9, 1.05),
        size_spread=rng.uniform(0.05, 0.18),
        elongation=log_uniform(rng, 0.06, 0.25),
    )
    number = max(round(specimen.nuclei_per_voxel * np.prod(shape) * rng.uniform(0.7, 1.3)), 1)
    return draw(rng, shape, specimen.diameter, place_up_to(rng, shape, specimen.diameter, packing, number), packing)


def sketch(rng: np.random.Generator, nuclei: Nuclei, diameter: float, specimen: Specimen) -> Tensor:
    """Return the slices that a painter is shown, (z, 2, y, x) on the specimen's grid.

    The first channel is the mask, as soft along z as the specimen. The second shades it with what a slice of a
    mask cannot tell, and what must agree from slice to slice: the brightness of each nucleus, and the light of
    those above and below.
    """
    optics = Optics(
        blur_z=math.hypot(Optics.blur_xy, specimen.blur_z),
        defocus=log_uniform(rng, 0.1, 1.5),
        unevenness=0.2,
        read_noise=0,
        shot_noise=0,
    )
    shade = photograph(rng, stain(rng, nuclei, diameter, Stain(variation=0.3, cytoplasm=0)), diameter, optics)
    shape = Resampling.fit(as_shape(shade.shape), (diameter,) * 3, specimen.diameter).model_shape
    soft = blur((nuclei.depth > 0).astype(np.float32), (specimen.blur_z * diameter, 0, 0))
    mask, shaded = (torch.from_numpy(regrid(field, shape)) for field in (soft, shade))
    return torch.stack([mask, Intensity(0, 1).apply(shaded)], dim=1)


def grain(rng: np.random.Generator, shape: Shape, specimen: Specimen) -> Tensor:
    """Return noise of unit variance, (z, 1, y, x), as coarse in the plane as the microscope's pixels."""
    pixels = (shape[0], *(max(round(size / step), 2) for size, step in zip(shape[1:], specimen.step[1:], strict=True)))
    noise = regrid(rng.standard_normal(pixels, dtype=np.float32), shape)
    return torch.from_numpy(noise / noise.std())[:, None]


class Painter(nn.Module):
    """It gives each pixel a mean and a level of noise, since no network makes fresh noise from a clean mask."""

    def __init__(self, size: Size, specimen: Specimen) -> None:
        super().__init__()
        self.size, self.specimen = size, specimen
        self.network = ResNet(2, 2, size)

    def forward(self, slices: Tensor, noise: Tensor | None = None) -> Tensor:
        mean, spread = self.network(slices).chunk(2, dim=1)
        image: Tensor = mean if noise is None else (mean + 0.3 * (spread - 2).sigmoid() * noise).clamp(min=0)
        return image

    @torch.no_grad()
    def paint(self, rng: np.random.Generator, slices: Tensor) -> Tensor:
        """Turn a whole sketch into a volume on the counter's intensity scale."""
        device, fixed = next(self.parameters()).device, copy.deepcopy(self).eval()
        noise = grain(rng, as_shape(slices[:, 0].shape), self.specimen)
        slabs = zip(slices.to(device).split(8), noise.to(device).split(8), strict=True)
        return torch.cat([fixed(*slab)[:, 0].cpu() for slab in slabs])

    def photograph(self, rng: np.random.Generator, nuclei: Nuclei, diameter: float) -> Field:
        """Return an image of drawn nuclei on their own grid, scaled as the simulator's are."""
        painted = self.paint(rng, sketch(rng, nuclei, diameter, self.specimen))
        return regrid(Intensity(0, 1).undo(painted).numpy(), as_shape(nuclei.depth.shape))

    def save(self, path: Path, run: dict[str, object]) -> None:
        header = {"size": asdict(self.size), "specimen": asdict(self.specimen), "recipe": run}
        write_tensors(path, KIND, self.state_dict(), header)

    @classmethod
    def load(cls, path: Path) -> Painter:
        arrays, header = read_tensors(path, KIND)
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        try:
            painter = cls(Size(**header["size"]), Specimen(**header["specimen"]))
            painter.load_state_dict(tensors)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise not_usable(path, KIND) from error
        return painter
