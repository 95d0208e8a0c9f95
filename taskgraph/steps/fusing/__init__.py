"""`@tg.fuse`: from a NumPy function, by tracing, to loops."""
