"""Graphs in other forms: DOT text, pictures and networkx."""
