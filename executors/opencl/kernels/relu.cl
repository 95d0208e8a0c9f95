__kernel void relu(__global const out_TYPE *x, __global out_TYPE *out, ulong count) {
    const size_t i = get_global_id(0);
    if (i >= count) return;
    const WORK value = LOAD(out_FORMAT, x, i);
    STORE(out, i, value <= 0 ? (WORK)0 : value);  // not max(), which would drop a NaN
}
