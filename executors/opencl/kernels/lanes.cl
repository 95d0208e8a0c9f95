// VALUES is LANES neighbouring values, which one work-item handles together. A GPU's work-items are its lanes, but
// compilers for CPUs don't vectorise across work-items once a kernel has loops or calls exp(), so there it is a vector.

#if LANES == 1
#define VALUES WORK
#define load_lanes(parts) (parts)[0]
#define store_lanes(values, parts) (parts)[0] = (values)
#define LOAD_RUN(format, array) LOAD(format, array, 0)
#define STORE_RUN(array, values) STORE(array, 0, values)
#else
#define VALUES PASTE(WORK, LANES)
#define load_lanes(parts) PASTE(vload, LANES)(0, parts)
#define store_lanes(values, parts) PASTE(vstore, LANES)(values, 0, parts)
#define CONVERT(type, values) PASTE(convert_, PASTE(type, LANES))(values)

#define load_run_plain(array) load_lanes(array)
#define load_run_fp16(array) PASTE(vload_half, LANES)(0, array)
#define load_run_flag(array) min(load_lanes(array), (PASTE(uchar, LANES))1)
#define LOAD_RUN(format, array) CONVERT(WORK, PASTE(load_run_, format)(array))

#define store_run_plain(array, values) store_lanes(CONVERT(out_TYPE, values), array)
#define store_run_fp16(array, values) PASTE(PASTE(vstore_half, LANES), _rte)(values, 0, array)
#define store_run_flag(array, values) store_run_plain(array, min(values, (VALUES)1))
#define STORE_RUN(array, values) PASTE(store_run_, out_FORMAT)(array, values)
#endif

#define INLINE static inline __attribute__((always_inline))

// Defines fetch_NAME(row, first, end, filler): the values from `first` on, with `filler` for those from `end` on.
#define DEFINE_FETCH(name)                                                                        \
    INLINE VALUES fetch_##name(__global const name##_TYPE *row, long first, long end, WORK filler) { \
        if (first + LANES <= end) return LOAD_RUN(name##_FORMAT, row + first);                    \
        if (first >= end) return (VALUES)filler;                                                  \
        WORK parts[LANES];                                                                        \
        for (int lane = 0; lane < LANES; ++lane)                                                  \
            parts[lane] = first + lane < end ? LOAD(name##_FORMAT, row, first + lane) : filler;   \
        return load_lanes(parts);                                                                 \
    }

// Writes the values that fall before `end`.
INLINE void put(__global out_TYPE *row, long first, long end, VALUES values) {
    if (first + LANES <= end) {
        STORE_RUN(row + first, values);
        return;
    }
    WORK parts[LANES];
    store_lanes(values, parts);
    for (int lane = 0; lane < LANES && first + lane < end; ++lane) STORE(row, first + lane, parts[lane]);
}
