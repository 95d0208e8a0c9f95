"""Peers written in C++: small programs of ours around other people's libraries. `python -m benchmarks.peers` installs
the libraries. Only the standard library is imported here, so that works before anything else is set up."""
