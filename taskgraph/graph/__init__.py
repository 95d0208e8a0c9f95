"""What to run: graphs, tasks, marks, operators, and the overlap of array views."""
