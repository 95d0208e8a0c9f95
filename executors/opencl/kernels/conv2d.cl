// A tiled convolution, with no flip and no padding.
//
// A group of ACROSS x DOWN work-items makes one tile of FILTERS planes of the output; each keeps FILTERS x LANES sums
// in registers. For one channel at a time, the tile's inputs and the weights are copied to local memory. A window
// larger than PART_ROWS x PART_COLUMNS is taken a part at a time.

#define TILE_ROWS (DOWN + PART_ROWS - 1)
#define TILE_RUNS (ACROSS + (PART_COLUMNS + LANES - 2) / LANES)
#define EACH_FILTER _Pragma("unroll") for (int f = 0; f < FILTERS; ++f)

DEFINE_FETCH(x)

__kernel __attribute__((reqd_work_group_size(ACROSS, DOWN, 1)))
void conv2d(__global const x_TYPE *x, __global const weights_TYPE *weights, __global out_TYPE *out,
            long channels, long height, long width, long filters, long rows, long columns) {
    __local WORK tile[TILE_ROWS][TILE_RUNS * LANES];
    __local WORK part[PART_ROWS][PART_COLUMNS][FILTERS];
    const int across = get_local_id(0), down = get_local_id(1), me = down * ACROSS + across;
    const long top = get_group_id(1) * DOWN, left = get_group_id(0) * ACROSS * LANES;
    const long out_height = height - rows + 1, out_width = width - columns + 1;
    const long sets = (filters + FILTERS - 1) / FILTERS;
    const long image = get_global_id(2) / sets, first_filter = get_global_id(2) % sets * FILTERS;
    const bool inside = top + down < out_height && left + across * LANES < out_width;

    VALUES totals[FILTERS];
    EACH_FILTER totals[f] = 0;
    // One loop for the channels and the window's parts: compilers for CPUs are slow with barriers in nested loops.
    long channel = 0, r0 = 0, s0 = 0;
    while (channel < channels) {
        const int part_rows = min(rows - r0, (long)PART_ROWS), part_columns = min(columns - s0, (long)PART_COLUMNS);
        __global const x_TYPE *plane = x + (image * channels + channel) * height * width;
        for (int i = me; i < TILE_ROWS * TILE_RUNS; i += DOWN * ACROSS) {
            const int r = i / TILE_RUNS, s = i % TILE_RUNS * LANES;
            const long y = top + r0 + r;
            store_lanes(fetch_x(plane + y * width, left + s0 + s, y < height ? width : 0, 0), &tile[r][s]);
        }
        for (int i = me; i < PART_ROWS * PART_COLUMNS * FILTERS; i += DOWN * ACROSS) {
            const int f = i % FILTERS, s = i / FILTERS % PART_COLUMNS, r = i / FILTERS / PART_COLUMNS;
            const long at = (((first_filter + f) * channels + channel) * rows + r0 + r) * columns + s0 + s;
            const bool exists = first_filter + f < filters && r < part_rows && s < part_columns;
            part[r][s][f] = exists ? LOAD(weights_FORMAT, weights, at) : 0;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        if (inside) {
            VALUES sums[FILTERS];
            EACH_FILTER sums[f] = 0;
            for (int r = 0; r < part_rows; ++r) {
                for (int s = 0; s < part_columns; ++s) {
                    const VALUES values = load_lanes(&tile[down + r][across * LANES + s]);
                    EACH_FILTER sums[f] += part[r][s][f] * values;
                }
            }
            EACH_FILTER totals[f] += sums[f];
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        s0 = s0 + PART_COLUMNS < columns ? s0 + PART_COLUMNS : 0;
        r0 = s0 ? r0 : r0 + PART_ROWS < rows ? r0 + PART_ROWS : 0;
        channel += !s0 && !r0;
    }
    for (int f = 0; inside && f < FILTERS && first_filter + f < filters; ++f) {
        const long row = (image * filters + first_filter + f) * out_height + top + down;
        put(out + row * out_width, left + across * LANES, out_width, totals[f]);
    }
}
