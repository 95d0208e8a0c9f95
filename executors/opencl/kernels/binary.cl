// a + b and a * b, with broadcasting.
//
// The host merges the axes that it can, and defines OUTER_AXES(X) as X(0) X(1) ... for all but the last. Along the last
// an operand moves by A_STEP or B_STEP, 0 or 1: constants, so that a compiler for a CPU can use vector loads.
// INDEX is 32 bits wide where that is enough, since a 64-bit division is slow.

#define STRIDES(k) , INDEX out_stride##k, INDEX a_stride##k, INDEX b_stride##k

#define LOCATE(k)                                   \
    const INDEX at##k = (INDEX)rest / out_stride##k; \
    rest -= at##k * out_stride##k;                  \
    in_a += at##k * a_stride##k;                    \
    in_b += at##k * b_stride##k;

#define BINARY(name, symbol)                                                                                     \
    __kernel void name(__global const A *a, __global const B *b, __global OUT *out,                              \
                       ulong count OUTER_AXES(STRIDES)) {                                                        \
        const size_t i = get_global_id(0);                                                                       \
        if (i >= count) return;                                                                                  \
        size_t rest = i, in_a = 0, in_b = 0;                                                                     \
        OUTER_AXES(LOCATE)                                                                                       \
        STORE(out, i, LOAD(A_FORMAT, a, in_a + rest * A_STEP) symbol LOAD(B_FORMAT, b, in_b + rest * B_STEP));   \
    }

BINARY(add, +)
BINARY(multiply, *)
