// Finds where each operand's element lies, given the place in an output that they broadcast to.
//
// The host defines OPERANDS(X, k) as X(a, k) X(b, k) ..., merges the axes that it can, and defines OUTER_AXES(X) as
// X(0) X(1) ... for all but the last. Along the last an operand moves by a_STEP, b_STEP ..., each 0 or 1: constants, so
// that a compiler for a CPU can use vector loads. INDEX is 32 bits wide where that is enough, since a 64-bit division
// is slow.

#define OPERAND_STRIDE(name, k) , INDEX name##_stride##k
#define AXIS_STRIDES(k) , INDEX out_stride##k OPERANDS(OPERAND_STRIDE, k)
#define STRIDES OUTER_AXES(AXIS_STRIDES)  // the last parameters of a kernel

#define START(name, k) size_t in_##name = 0;
#define ADVANCE(name, k) in_##name += at##k * name##_stride##k;
#define FINISH(name, k) in_##name += rest * name##_STEP;
#define LOCATE_AXIS(k)                               \
    const INDEX at##k = (INDEX)rest / out_stride##k; \
    rest -= at##k * out_stride##k;                   \
    OPERANDS(ADVANCE, k)

// Declares in_a, in_b ...
#define LOCATE(place)       \
    size_t rest = place;    \
    OPERANDS(START, 0)      \
    OUTER_AXES(LOCATE_AXIS) \
    OPERANDS(FINISH, 0)
