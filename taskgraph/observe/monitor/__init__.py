"""Watching a program while it runs: snapshots of its runtimes, and the socket that serves them to `taskgraph top`."""
