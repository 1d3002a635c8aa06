"""The two array libraries that a block's steps run on: NumPy with SciPy, or CuPy with cuCIM."""

import functools
import importlib.util
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError

Device = Literal["cpu", "cuda"]

#: A NumPy or a CuPy array. Both go to and from torch through DLPack, without a copy.
Array = Any


@dataclass(frozen=True)
class Backend:
    """The array operations of one device."""

    device: Device
    xp: Any  #: the module numpy or cupy
    ndimage: Any  #: the module scipy.ndimage or cupyx.scipy.ndimage
    #: Takes a mask and the flat indices of its true voxels. Returns the 26-connected component of each, from 0 in
    #: C order, and the number of components.
    label: Callable[[Array, Array], tuple[Array, int]]
    #: Takes positions and weights, (taps, n) each, and an axis. Returns a function that makes n weighted sums along
    #: that axis of a float32 array. Each adds in the order of the taps, so its bits do not depend on the rest.
    interpolator: Callable[[NDArray[np.intp], NDArray[np.float32], int], Callable[[Array], Array]]
    #: The Euclidean distance, in voxels, from each true voxel to the nearest false one in the array. There must
    #: be one. A GPU pads the array to a cube, so keep it near that shape.
    distance: Callable[[Array], Array]
    #: Takes such an array of ids, flat indices and a reach. Returns the id nearest to each that is not 0, or 0 if
    #: there is none within reach.
    nearest: Callable[[Array, Array, float], Array]
    to_host: Callable[[Array], NDArray[Any]]
    batch_voxels: int  #: how many voxels a chain of array operations should take at a time
    #: Within it, a thread's copies and kernels do not wait for those of other threads.
    own_queue: Callable[[], AbstractContextManager[object]] = nullcontext
    stream: Callable[[], int] = int  #: the address of the thread's current CUDA stream, or 0 for the default one
    memory: Callable[[], float] = lambda: math.inf  #: the device's own, in bytes


@functools.cache
def get_backend(device: Device) -> Backend:
    """Return the array operations of a device. Its libraries are imported now."""
    if device == "cpu":
        from scipy import ndimage

        from bigcount.backend import cpu

        edt = ndimage.distance_transform_edt
        return Backend(device, np, ndimage, cpu.label, cpu.interpolator, edt, cpu.nearest, np.asarray, 2**19)
    import cupy
    from cucim.core.operations import morphology

    from bigcount.backend import cuda

    ndimage, edt = importlib.import_module("cupyx.scipy.ndimage"), morphology.distance_transform_edt
    return Backend(
        device, cupy, ndimage, cuda.label, cuda.interpolator, edt, cuda.nearest, cupy.asnumpy, 2**24,
        cuda.own_stream, lambda: cupy.cuda.get_current_stream().ptr, lambda: cupy.cuda.runtime.memGetInfo()[1],
    )  # fmt: skip


def is_usable(voxels: Array) -> Array:
    """Mark the floats that are data: not NaN, not infinite, and small enough to add up in float32."""
    return abs(voxels) < np.float64(1e37)


def choose_device(asked: str) -> Device:
    """Return the device to use for ``auto``, ``cpu`` or ``cuda``, and refuse ``cuda`` where it cannot run."""
    if asked not in ("auto", "cpu", "cuda"):
        raise BigcountError(f"There is no device {asked!r}; choose auto, cpu or cuda.")
    if asked == "cpu":
        return "cpu"
    obstacle = _cuda_obstacle()
    if obstacle and asked == "cuda":
        raise BigcountError(f"CUDA cannot be used because {obstacle}, or pass --device cpu.")
    return "cpu" if obstacle else "cuda"


def gpu_count() -> int:
    """Return how many GPUs the networks can run on."""
    from bigcount.networks import torch_runtime

    return torch_runtime.gpu_count()


def _cuda_obstacle() -> str | None:
    if not all(importlib.util.find_spec(name) for name in ("cupy", "cucim", "dask_cuda")):
        return "CuPy, cuCIM or dask-cuda is missing; install bigcount's cuda12 or cuda13 extra"
    if not gpu_count():
        return "torch sees no GPU; check the NVIDIA driver and that torch is a CUDA build"
    try:
        get_backend("cuda")
    except ImportError:
        return "CuPy or cuCIM does not load; install the one of the cuda12 and cuda13 extras that matches torch"
    return None
