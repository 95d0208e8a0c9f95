"""`rt.stream`: one graph run on a series of inputs, a few at a time."""
