// WORK holds every value of x that matters, so there is one rounding: in the store.
__kernel void cast(__global const x_TYPE *x, __global out_TYPE *out, ulong count) {
    const size_t i = get_global_id(0);
    if (i >= count) return;
    STORE(out, i, LOAD(x_FORMAT, x, i));
}
