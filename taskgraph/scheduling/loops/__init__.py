"""The loops of scheduling that numba compiles, each when a policy first calls it.

They share a folder because an edit to any file in it discards their cached code. They allocate nothing: `Problem` makes
the arrays, whose rows are declared in `records`.
"""
