"""Steps: operators that are written once, in Python, and get generated kernels for every device.

    @tg.fuse    fusing: a NumPy function is traced, and its operations are fused into loop nests   ─┐
    @tg.kernel  translating: the source of Python loops is typed, and checked for races            ─┤
                                                                                                    ▼
    scalar: what NumPy does to one number, as expressions ──▶ statements ──▶ backends: OpenCL C, or numba

Either front end makes a `Program` for a call's shapes and dtypes, which takes a millisecond or so. Shapes and strides
reach the generated code as arguments, so the programs for different shapes share one text, and one build.
"""
