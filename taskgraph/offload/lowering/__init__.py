"""Turns a segment's tasks into a list of copies and launches. It reserves blocks, but issues nothing.

`binding` and `fusion` make calls on views. `lifetimes` and `hulls` look at all the calls together. `lower` then goes
through the calls in order, and has `coherence` add the copies that each needs to the `draft`.
"""
