"""The kernel language. A fault is blamed on the innermost frame outside this package, which is the kernel's line."""
