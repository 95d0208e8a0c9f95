"""The threads that run tasks on the CPU, and the limits on the threads that BLAS and OpenMP start inside them."""
