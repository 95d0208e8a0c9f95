"""Watches a program while it runs, for `taskgraph top`.

    In the program   tally adds up a runtime's events; watch makes snapshots; server sends them over a Unix socket
    In `top`         client asks for them
    In both          discovery names each process's socket

A new figure goes in `RuntimeWatch.snapshot`, and is drawn by `cli.dashboard`.
"""
