"""The bilateral filter. A work-item takes one value, or on a CPU a run of neighbours."""

from executors.opencl.device import Device
from executors.opencl.kernel import Kernel
from executors.opencl.kernels.templates import QUIET, source, types, within_limit
from taskgraph.device import DeviceArray


def denoise(device: Device, image: DeviceArray, out: DeviceArray) -> Kernel:
    height, width, channels = (*image.shape, 1)[:3]
    length, lanes = width * channels, 8 if device.emulated else 1
    text = source(types(device, out.dtype, image=image, out=out) | {"LANES": lanes}, "lanes", "denoise")
    items, args = height * -(-length // lanes), ("image", "out", height, length, channels)
    return within_limit(device, lambda most: Kernel(text, grid=items, group=min(64, most), args=args, options=QUIET))
