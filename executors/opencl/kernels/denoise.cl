// A 5x5 bilateral filter on each channel, with the border repeated. A row is `length` values, channels interleaved.
// A work-item filters LANES neighbouring values of one row.

#define RADIUS 2
#define SPACE ((WORK)2 / 9)  // 1 / (2 * 1.5^2)
#define RANGE ((WORK)50)     // 1 / (2 * 0.1^2)

// The values at `first` and after. Beyond either end of the row, the same channel of the pixel at that end.
static VALUES fetch(__global const out_TYPE *row, long first, long length, int channels) {
    if (first >= 0 && first + LANES <= length) return LOAD_RUN(out_FORMAT, row + first);
    WORK parts[LANES];
    for (int lane = 0; lane < LANES; ++lane) {
        long at = first + lane;
        while (at < 0) at += channels;
        while (at >= length) at -= channels;
        parts[lane] = LOAD(out_FORMAT, row, at);
    }
    return load_lanes(parts);
}

__kernel void denoise(__global const out_TYPE *image, __global out_TYPE *out, long height, long length, int channels) {
    const long per_row = (length + LANES - 1) / LANES;
    const long y = get_global_id(0) / per_row;
    const long x = get_global_id(0) % per_row * LANES;
    if (y >= height) return;

    const VALUES centre = fetch(image + y * length, x, length, channels);
    VALUES total = 0, weights = 0;
    for (int dy = -RADIUS; dy <= RADIUS; ++dy) {
        __global const out_TYPE *row = image + clamp(y + dy, 0L, height - 1) * length;
        for (int dx = -RADIUS; dx <= RADIUS; ++dx) {
            const VALUES value = fetch(row, x + dx * (long)channels, length, channels);
            const VALUES weight = exp((value - centre) * (value - centre) * -RANGE - (dy * dy + dx * dx) * SPACE);
            total += weight * value;
            weights += weight;
        }
    }
    put(out + y * length, x, length, total / weights);
}
