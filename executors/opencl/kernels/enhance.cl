__kernel void enhance(__global const OUT *image, __global OUT *out, ulong count) {
    const size_t i = get_global_id(0);
    if (i >= count) return;
    const WORK value = LOAD(OUT_FORMAT, image, i);
    const WORK c = value < 0 ? (WORK)0 : value > 1 ? (WORK)1 : value;  // not clamp(), which would drop a NaN
    STORE(out, i, c * (0.5f + c * (1.5f - c)));
}
