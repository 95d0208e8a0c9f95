"""In what order to run it: a graph compiled into arrays."""
