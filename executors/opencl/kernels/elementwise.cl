// add, multiply and axpy, with broadcasting. FORMULA is the result in terms of VALUE(a), VALUE(b) ...

#pragma OPENCL FP_CONTRACT OFF  // to round as NumPy does; memory sets the pace anyway

#define PARAMETER(name, k) __global const name##_TYPE *name,
#define VALUE(name) LOAD(name##_FORMAT, name, in_##name)

__kernel void NAME(OPERANDS(PARAMETER, 0) __global out_TYPE *out, ulong count STRIDES) {
    const size_t i = get_global_id(0);
    if (i >= count) return;
    LOCATE(i)
    STORE(out, i, FORMULA);
}
