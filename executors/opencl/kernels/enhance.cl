__kernel void enhance(__global const out_TYPE *image, __global out_TYPE *out, ulong count) {
    const size_t i = get_global_id(0);
    if (i >= count) return;
    const WORK value = LOAD(out_FORMAT, image, i);
    const WORK c = value < 0 ? (WORK)0 : value > 1 ? (WORK)1 : value;  // not clamp(), which would drop a NaN
    STORE(out, i, c * (0.5f + c * (1.5f - c)));
}
