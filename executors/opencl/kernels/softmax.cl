// A team for each row. A NaN need not win the maximum: it reaches every element through the sum.

DEFINE_FETCH(x)
#define POWER exp(fetch_x(row, at, length, -INFINITY) - top)

__kernel __attribute__((reqd_work_group_size(TEAM, 1, 1)))
void softmax(__global const x_TYPE *x, __global out_TYPE *out, long length) {
    __local WORK tops[TEAM], totals[TEAM];
    const long start = get_group_id(0) * length;
    __global const x_TYPE *row = x + start;

    VALUES largest = (WORK)-INFINITY;
    FOR_MY_SHARE(at, length) largest = fmax(largest, fetch_x(row, at, length, -INFINITY));
    const WORK top = team_max(largest, tops);

    VALUES powers = 0;
    ADD_MY_SHARE(powers, length, POWER)
    const WORK total = team_sum(powers, totals);

    FOR_MY_SHARE(at, length) put(out + start, at, length, POWER / total);
}
