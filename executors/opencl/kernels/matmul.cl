// A tiled matrix product, for each matrix of a broadcast stack.
//
// A group of ACROSS x DOWN work-items makes one tile of the output. It copies DEPTH columns of `a` and rows of `b` at a
// time to local memory, padded with zeros, and each work-item keeps ROWS x LANES sums in registers.

#define TILE_ROWS (DOWN * ROWS)
#define TILE_COLUMNS (ACROSS * LANES)
#define EACH_ROW _Pragma("unroll") for (int row = 0; row < ROWS; ++row)

DEFINE_FETCH(a)
DEFINE_FETCH(b)

__kernel __attribute__((reqd_work_group_size(ACROSS, DOWN, 1)))
void matmul(__global const a_TYPE *a, __global const b_TYPE *b, __global out_TYPE *out,
            long height, long width, long depth STRIDES) {
    __local WORK a_tile[TILE_ROWS][DEPTH];
    __local VALUES b_tile[DEPTH][ACROSS];
    const int x = get_local_id(0), y = get_local_id(1);
    const long top = get_group_id(1) * TILE_ROWS, column = get_global_id(0) * LANES;
    LOCATE(get_global_id(2))
    a += in_a * height * depth;
    b += in_b * depth * width;
    out += get_global_id(2) * height * width;

    VALUES totals[ROWS];
    EACH_ROW totals[row] = 0;
    for (long done = 0; done < depth; done += DEPTH) {
        for (int i = y * ACROSS + x; i < TILE_ROWS * (DEPTH / LANES); i += DOWN * ACROSS) {
            const int row = i / (DEPTH / LANES), k = i % (DEPTH / LANES) * LANES;
            const VALUES values = fetch_a(a + (top + row) * depth, done + k, top + row < height ? depth : 0, 0);
            store_lanes(values, &a_tile[row][k]);
        }
        for (int k = y; k < DEPTH; k += DOWN)
            b_tile[k][x] = fetch_b(b + (done + k) * width, column, done + k < depth ? width : 0, 0);
        barrier(CLK_LOCAL_MEM_FENCE);

        if (top + y * ROWS < height && column < width) {
            VALUES sums[ROWS];
            EACH_ROW sums[row] = 0;
            for (int k = 0; k < DEPTH; ++k) {
                const VALUES values = b_tile[k][x];
                EACH_ROW sums[row] += a_tile[y * ROWS + row][k] * values;
            }
            EACH_ROW totals[row] += sums[row];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    for (int row = 0; row < ROWS && top + y * ROWS + row < height; ++row)
        put(out + (top + y * ROWS + row) * width, column, width, totals[row]);
}
