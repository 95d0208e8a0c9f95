"""Peers written in C++: small programs of ours around other people's libraries. `python -m benchmarks.peers` installs
the libraries. That command imports only the standard library, so it works before anything else is set up."""
