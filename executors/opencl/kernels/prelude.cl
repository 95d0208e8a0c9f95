// Put before every built-in kernel. Arrays of any dtype are read and written through these macros, so that half
// precision needs no cl_khr_fp16, which NVIDIA lacks. The build defines WORK, the type to compute in, and for each
// array `x` its element type, x_TYPE, and x_FORMAT: plain, fp16 or flag.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)

#define load_plain(array, i) (array)[i]
#define load_fp16(array, i) vload_half(i, array)
#define load_flag(array, i) ((array)[i] != 0)
#define LOAD(format, array, i) ((WORK)PASTE(load_, format)(array, i))

#define store_plain(array, i, value) (array)[i] = (out_TYPE)(value)
#define store_fp16(array, i, value) vstore_half_rte(value, i, array)
#define store_flag(array, i, value) (array)[i] = (value) != 0
#define STORE(array, i, value) PASTE(store_, out_FORMAT)(array, i, value)
