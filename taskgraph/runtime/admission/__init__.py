"""When a submitted run may start: the order among runs that share written data."""
