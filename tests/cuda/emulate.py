"""Run a count down the CUDA path on a CPU, and print what happened as JSON.

Each call to CuPy, cuCIM and dask-cuda is first bound against the real library's signature, and then carried
out by NumPy, SciPy or a plain dask cluster. As with CuPy, device arrays refuse to mix with host arrays.
"""

import contextlib
import inspect
import json
import numbers
import re
import sys
import threading
import types
from collections import Counter

import cupy
import cupyx.scipy.ndimage
import dask_cuda
import numpy as np
import torch
from cucim.core.operations import morphology
from cucim.skimage import measure
from phantoms import balls, scattered
from scipy import ndimage

import bigcount
from bigcount import backend
from bigcount.blockwise import cluster
from bigcount.networks import torch_runtime
from bigcount.training.synthesise import make_pair

FILTERS = ("gaussian_filter", "maximum_filter")
calls, moved = Counter(), Counter()
current = threading.local()  # the stream of each library


def bind(name, real, *args, **kwargs):
    calls[name] += 1
    if isinstance(real, cupy.ufunc):
        assert len(args) == real.nin, name
    else:
        signature(real).bind(*args, **kwargs)


def signature(real):
    try:
        return inspect.signature(real)
    except ValueError:  # Cython puts a compiled method's signature on the first line of its docstring
        parameters = re.search(r"\((.*)\)", real.__doc__)[1]
        untyped = re.sub(r"\w+ (?=\w)", "", parameters)
        return inspect.signature(eval(f"lambda {untyped}: None"))


def to_numpy(value):
    if isinstance(value, list | tuple):
        return type(value)(map(to_numpy, value))
    if isinstance(value, np.ndarray):
        assert isinstance(value, DeviceArray), "a host array was given to the device"
        return np.ndarray.view(value, np.ndarray)
    return value


def to_device(value):
    if isinstance(value, tuple):
        return tuple(map(to_device, value))
    return value.view(DeviceArray) if isinstance(value, np.ndarray) else value


def on_device(function, *args, **kwargs):
    return to_device(function(*to_numpy(args), **{key: to_numpy(value) for key, value in kwargs.items()}))


class DeviceArray(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return on_device(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function, *_):
        raise AssertionError(f"numpy.{function.__name__} was called on a device array")

    def __setitem__(self, key, value):
        to_numpy(self)[key] = to_numpy(value)

    def __getattribute__(self, name):
        value = super().__getattribute__(name)
        if name.startswith("_"):
            return value
        real = getattr(cupy.ndarray, name)
        if not callable(value):
            return value

        def method(*args, **kwargs):
            bind(f"ndarray.{name}", real, self, *args, **kwargs)
            return on_device(getattr(np.ndarray, name), self, *args, **kwargs)

        return method


class Checked:
    """A CuPy name that runs as its NumPy twin."""

    def __init__(self, name, real, twin):
        self.name, self.real, self.twin = name, real, twin

    def __call__(self, *args, **kwargs):
        bind(self.name, self.real, *args, **kwargs)
        return on_device(self.twin, *args, **kwargs)

    def __getattr__(self, name):
        real, twin = getattr(self.real, name), getattr(self.twin, name)
        return real if isinstance(real, type | numbers.Number) else Checked(f"{self.name}.{name}", real, twin)


class Stream:
    def __init__(self, **kwargs):
        bind("cupy.Stream", cupy.cuda.Stream.__init__, self, **kwargs)
        assert hasattr(cupy.cuda.Stream, "__enter__")
        assert "Stream.ptr" in cupy.cuda.Stream.__doc__
        self.ptr = id(self)

    def __enter__(self):
        current.cupy = self.ptr

    def __exit__(self, *_):
        current.cupy = 0


def get_current_stream(*args, **kwargs):
    bind("cupy.get_current_stream", cupy.cuda.get_current_stream, *args, **kwargs)
    assert "cupy.cuda.Stream: The current" in cupy.cuda.get_current_stream.__doc__
    return types.SimpleNamespace(ptr=getattr(current, "cupy", 0))


def memory_info(*args, **kwargs):
    """Report that nothing is free, since a plan must rest on the total."""
    bind("cupy.memGetInfo", cupy.cuda.runtime.memGetInfo, *args, **kwargs)
    assert re.search(r"free:.*total:", cupy.cuda.Device.mem_info.__doc__, re.DOTALL)  # which returns the same pair
    return 0, 2**36


def external_stream(*args, real=torch.cuda.ExternalStream, **kwargs):
    bind("torch.ExternalStream", real, *args, **kwargs)
    return types.SimpleNamespace(cuda_stream=signature(real).bind(*args, **kwargs).arguments["stream_ptr"])


@contextlib.contextmanager
def torch_stream(stream, real=torch.cuda.stream):
    bind("torch.stream", real, stream)
    current.torch = stream.cuda_stream
    yield
    current.torch = 0


def to_torch(array, real=torch_runtime.from_dlpack):
    """On a stream other than CuPy's, torch would race with the kernels that fill an array."""
    stream = getattr(current, "cupy", 0)
    assert getattr(current, "torch", 0) == stream, "torch is not on CuPy's stream"
    if stream:
        calls["torch.from_dlpack"] += 1
        array = to_numpy(array)
    return real(array)


class CheckedCupy(types.ModuleType):
    cuda = types.SimpleNamespace(
        Stream=Stream, get_current_stream=get_current_stream, runtime=types.SimpleNamespace(memGetInfo=memory_info)
    )

    def __getattr__(self, name):
        return getattr(Checked("cupy", cupy, np), name)

    def asarray(self, array):
        bind("cupy.asarray", cupy.asarray, array)
        if isinstance(array, DeviceArray):
            return array
        moved["volumes up"] += array.ndim == 3
        return array.view(DeviceArray)

    def asnumpy(self, array):
        bind("cupy.asnumpy", cupy.asnumpy, array)
        moved["values down"] += array.size
        return to_numpy(array)


def label(*args, real=measure.label, **kwargs):
    bind("cucim.label", real, *args, **kwargs)
    assert kwargs["return_num"]
    labels, count = ndimage.label(to_numpy(args[0]), ndimage.generate_binary_structure(3, kwargs["connectivity"]))
    return to_device(labels), count


def distance(*args, real=morphology.distance_transform_edt, **kwargs):
    bind("cucim.distance_transform_edt", real, *args, **kwargs)
    found = on_device(ndimage.distance_transform_edt, *args, **kwargs)
    return found if kwargs.get("return_indices") else found.astype(np.float32)


def cuda_cluster(real=dask_cuda.LocalCUDACluster, **kwargs):
    bind("LocalCUDACluster", real, **kwargs)
    # It hands on the options that it does not name, so those must be LocalCluster's.
    assert set(kwargs) <= {*inspect.signature(real).parameters, *inspect.signature(cluster.LocalCluster).parameters}
    assert kwargs["host"] == kwargs["dashboard_address"].split(":")[0] == "127.0.0.1"
    return cluster._thread_cluster(1)


def main():
    image = balls((40, 90, 130), scattered((40, 90, 130))).astype(np.float32)
    image[::7, ::9, :50:5] = np.nan
    methods = ("gan", "watershed", "objects")
    labelled = bigcount.count(image, diameter=10, labels=True, device="cpu")
    on_cpu = {method: bigcount.count(image, diameter=10, method=method, device="cpu") for method in methods}

    measure.label, dask_cuda.LocalCUDACluster, torch.cuda.device_count = label, cuda_cluster, lambda: 1
    morphology.distance_transform_edt, torch_runtime.from_dlpack = distance, to_torch
    torch.cuda.stream, torch.cuda.ExternalStream = torch_stream, external_stream
    torch_runtime.has_integer_kernels = lambda: False  # a GPU does the generator's integer arithmetic in floats
    real = {"cupy": cupy, "cupyx.scipy.ndimage": cupyx.scipy.ndimage}
    sys.modules["cupy"] = CheckedCupy("cupy")
    sys.modules["cupyx.scipy.ndimage"] = types.SimpleNamespace(
        **{
            name: Checked(f"cupyx.{name}", getattr(cupyx.scipy.ndimage, name), getattr(ndimage, name))
            for name in FILTERS
        }
    )
    backend.get_backend("cuda")
    sys.modules.update(real)
    runs = {}
    for method in methods:
        calls.clear()
        moved.clear()
        result = bigcount.count(image, diameter=10, method=method, block=64)
        assert result.summary["device"] == "cuda"
        same = result.nuclei.equals(on_cpu[method].nuclei)
        runs[method] = {"calls": dict(calls), "moved": dict(moved), "summary": result.summary, "same_as_cpu": same}
    calls.clear()
    result = bigcount.count(image, diameter=10, labels=True)
    runs["labels"] = {"calls": dict(calls), "same_as_cpu": result.nuclei.equals(labelled.nuclei)}
    calls.clear()
    cpu, cuda = (
        make_pair(np.random.default_rng(0), backend.get_backend(d), (24, 24, 24), 9)[0] for d in ("cpu", "cuda")
    )
    runs["synth"] = {"calls": dict(calls), "same_as_cpu": np.array_equal(cpu.distance, cuda.distance)}
    print(json.dumps(runs))


if __name__ == "__main__":
    main()
