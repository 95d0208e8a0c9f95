"""Runs a step's generated code straight on each backend, so that a test chooses the views that a kernel is given."""

import copy
import functools
import math

import numpy as np

from taskgraph.device import DeviceArray, DeviceView


def on_host(op, *args):
    arguments, value = op.bind(op.arrange(args))
    op.step.for_host(arguments)(*arguments)
    return value


class OnOpenCL:
    """With `as_gpu`, a CPU's driver is given the code that is meant for a GPU."""

    def __init__(self, device, as_gpu):
        import pyopencl as cl

        from executors.opencl.launch import Library

        self.queue, self.library = cl.CommandQueue(device.context), Library(device)
        self.device = copy.copy(device)
        self.device.emulated = not as_gpu
        self.__name__ = f"{device.handle.platform.name.split()[0]}-{'gpu' if as_gpu else 'cpu'}-code"

    def __call__(self, op, *args):
        import pyopencl as cl

        from executors.opencl import generated

        arguments, value = op.bind(op.arrange(args))
        outlines = [DeviceArray(None, x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in arguments]
        kernel = generated.prepare(self.library, self.device, op, op.step, outlines)
        placed, copies = list(arguments), []
        for position, array in enumerate(arguments):
            if isinstance(array, np.ndarray):
                twin = array if kernel.takes_views else np.array(array, order="C")
                low, high = np.lib.array_utils.byte_bounds(twin)
                memory = np.zeros(max(high - low, 1) if twin.size else 1, np.uint8)
                offset = twin.ctypes.data - low if twin.size else 0
                view = np.ndarray(twin.shape, twin.dtype, memory, offset, twin.strides if twin.size else None)
                view[...] = twin
                buffer = cl.Buffer(self.device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=memory)
                placed[position] = DeviceView(buffer, twin.shape, twin.dtype, offset, twin.strides)
                copies += [(buffer, memory, view, array)] * bool(op.accesses[position])
        for shape, dtype in getattr(kernel, "temporaries", ()):
            poison = np.full(math.prod(shape) * dtype.itemsize, 0xFF, np.uint8)  # NaN, so a read before a write shows
            buffer = cl.Buffer(self.device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=poison)
            placed.append(DeviceArray(buffer, shape, dtype))
        for stage, positions in getattr(kernel, "stages", [(kernel, range(len(placed)))]):
            stage.enqueue(self.queue, [placed[position] for position in positions], None)
        for buffer, memory, view, array in copies:
            cl.enqueue_copy(self.queue, memory, buffer)
            array[...] = view
        return value


@functools.cache
def on_opencl():
    """Both kinds of code on every driver."""
    from executors.opencl.device import usable_devices

    return [OnOpenCL(device, as_gpu) for device in usable_devices() for as_gpu in (False, True)]


def is_simulated(backends):
    """Oclgrind runs a kernel thousands of times more slowly than a driver does."""
    return backends[-1].__name__.startswith("Oclgrind")
