"""Pickles of a `Schedule` from release 0.1.0 look for the class here."""

from taskgraph.scheduling.problem import Schedule as Schedule
