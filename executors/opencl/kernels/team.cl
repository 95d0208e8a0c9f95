// A team is the TEAM work-items of one group, a power of two, which go along a row together.

#define PLUS(a, b) ((a) + (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))

// Defines name(values, shared), which combines all lanes of all the team's work-items, and tells each the result.
#define DEFINE_COMBINE(name, COMBINE)                                                \
    INLINE WORK name(VALUES values, __local WORK *shared) {                          \
        WORK parts[LANES];                                                           \
        store_lanes(values, parts);                                                  \
        WORK result = parts[0];                                                      \
        for (int lane = 1; lane < LANES; ++lane) result = COMBINE(result, parts[lane]); \
        if (TEAM == 1) return result;                                                \
        const int me = get_local_id(0);                                              \
        shared[me] = result;                                                         \
        for (int apart = TEAM / 2; apart > 0; apart /= 2) {                          \
            barrier(CLK_LOCAL_MEM_FENCE);                                            \
            if (me < apart) shared[me] = COMBINE(shared[me], shared[me + apart]);    \
        }                                                                            \
        barrier(CLK_LOCAL_MEM_FENCE);                                                \
        return shared[0];                                                            \
    }

DEFINE_COMBINE(team_sum, PLUS)
DEFINE_COMBINE(team_max, LARGER)

#define STEP (TEAM * LANES)
#define MY_FIRST ((long)get_local_id(0) * LANES)
#define FOR_MY_SHARE(at, length) for (long at = MY_FIRST; at < length; at += STEP)

// Adds TERM, an expression in `at`, to `total` over a work-item's share of a row. Blocks are summed apart, and blocks
// of blocks, so that a long row doesn't add small terms to a large total.
#define BLOCK (64L * STEP)
#define ADD_MY_SHARE(total, length, TERM)                                                         \
    for (long outer = 0; outer < length; outer += 64 * BLOCK) {                                   \
        VALUES blocks = 0;                                                                        \
        for (long inner = outer; inner < min(length, outer + 64 * BLOCK); inner += BLOCK) {       \
            VALUES block = 0;                                                                     \
            const long end = min(length, inner + BLOCK);                                          \
            for (long at = inner + MY_FIRST; at < end; at += STEP) block += TERM;                 \
            blocks += block;                                                                      \
        }                                                                                         \
        total += blocks;                                                                          \
    }
