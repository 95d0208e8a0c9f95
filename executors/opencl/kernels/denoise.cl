// A 5x5 bilateral filter on each channel, with the border repeated. A row is `length` values, channels interleaved.
//
// A work-item filters LANES neighbouring values of one row: 1 on a GPU, whose work-items are its lanes, and a vector
// on a CPU, whose compilers don't vectorise exp() across work-items.

#define RADIUS 2
#define SPACE ((WORK)2 / 9)  // 1 / (2 * 1.5^2)
#define RANGE ((WORK)50)     // 1 / (2 * 0.1^2)

#if LANES == 1
#define VALUES WORK
#define load_lanes(parts) (parts)[0]
#define store_lanes(values, parts) (parts)[0] = (values)
#else
#define VALUES PASTE(WORK, LANES)
#define load_lanes(parts) PASTE(vload, LANES)(0, parts)
#define store_lanes(values, parts) PASTE(vstore, LANES)(values, 0, parts)
#define load_run_plain(row) PASTE(vload, LANES)(0, row)
#define load_run_fp16(row) PASTE(vload_half, LANES)(0, row)
#endif

// The values at `first` and after. Beyond either end of the row, the same channel of the pixel at that end.
static VALUES fetch(__global const OUT *row, long first, long length, int channels) {
#if LANES > 1
    if (first >= 0 && first + LANES <= length) return PASTE(load_run_, OUT_FORMAT)(row + first);
#endif
    WORK parts[LANES];
    for (int lane = 0; lane < LANES; ++lane) {
        long at = first + lane;
        while (at < 0) at += channels;
        while (at >= length) at -= channels;
        parts[lane] = LOAD(OUT_FORMAT, row, at);
    }
    return load_lanes(parts);
}

__kernel void denoise(__global const OUT *image, __global OUT *out, long height, long length, int channels) {
    const long per_row = (length + LANES - 1) / LANES;
    const long y = get_global_id(0) / per_row;
    const long x = get_global_id(0) % per_row * LANES;
    if (y >= height) return;

    const VALUES centre = fetch(image + y * length, x, length, channels);
    VALUES total = 0, weights = 0;
    for (int dy = -RADIUS; dy <= RADIUS; ++dy) {
        __global const OUT *row = image + clamp(y + dy, 0L, height - 1) * length;
        for (int dx = -RADIUS; dx <= RADIUS; ++dx) {
            const VALUES value = fetch(row, x + dx * (long)channels, length, channels);
            const VALUES weight = exp((value - centre) * (value - centre) * -RANGE - (dy * dy + dx * dx) * SPACE);
            total += weight * value;
            weights += weight;
        }
    }

    WORK parts[LANES];
    store_lanes(total / weights, parts);
    for (int lane = 0; lane < LANES && x + lane < length; ++lane) STORE(out, y * length + x + lane, parts[lane]);
}
