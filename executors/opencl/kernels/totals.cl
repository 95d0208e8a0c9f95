// sum, dot, and a matrix times a vector. Team i adds up the `length` values of `a` from i * length on, short of
// `count`, each multiplied by one of `b` if there is a `b`. That moves on by `b_stride` from one team to the next.

DEFINE_FETCH(a)
#ifdef b_TYPE
DEFINE_FETCH(b)
#define AND_B __global const b_TYPE *b, long b_stride,
#define TERM fetch_a(row, at, mine, 0) * fetch_b(b + i * b_stride, at, mine, 0)
#else
#define AND_B
#define TERM fetch_a(row, at, mine, 0)
#endif

__kernel __attribute__((reqd_work_group_size(TEAM, 1, 1)))
void totals(__global const a_TYPE *a, AND_B __global out_TYPE *out, long length, long count) {
    __local WORK shared[TEAM];
    const long i = get_group_id(0), mine = min(length, count - i * length);
    __global const a_TYPE *row = a + i * length;
    VALUES total = 0;
    ADD_MY_SHARE(total, mine, TERM)
    const WORK result = team_sum(total, shared);
    if (get_local_id(0) == 0) STORE(out, i, result);
}
