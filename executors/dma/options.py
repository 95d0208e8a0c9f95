"""Checks on the options of simulated devices. Each returns the value, or raises an error that names the option."""

import math
import numbers


def number(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name}= must be a number, not {value!r}")
    return value


def positive(name: str, value: float) -> float:
    if not number(name, value) > 0:
        raise ValueError(f"{name}= must be above 0, not {value!r}")
    return value


def count(name: str, value: int) -> int:
    if positive(name, value) % 1 != 0:
        raise ValueError(f"{name}= must be a whole number, not {value!r}")
    return int(value)


def duration(name: str, value: float) -> float:
    if not 0 <= number(name, value) < math.inf:
        raise ValueError(f"{name}= must be a finite number of seconds, 0 or more, not {value!r}")
    return value
