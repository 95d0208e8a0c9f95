"""How figures and targets are spelled, so that the text, the tables and the plots agree."""

from benchmarks.harness.bench import Bench, Ratio
from benchmarks.harness.contender import Missing
from benchmarks.harness.figures import Samples

QUICK_WARNING = "These are from --quick, whose sizes are too small for the times to mean anything."
_TIME_SCALES = ((1.0, "s"), (1e-3, "ms"), (1e-6, "us"))


def digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def time_scale(seconds: float) -> tuple[float, str]:
    return next((each for each in _TIME_SCALES if seconds >= each[0]), (1e-9, "ns"))


def duration(seconds: float) -> str:
    scale, symbol = time_scale(seconds)
    return f"{digits(seconds / scale)} {symbol.replace('u', 'µ')}"


def spread(samples: Samples, scale: float = 1) -> str:
    """Nothing, for a figure that was measured once."""
    lower, upper = samples.quartiles
    return f"({digits(lower / scale)} to {digits(upper / scale)})" if len(samples.values) > 1 else ""


def symbol(ratio: Ratio) -> str:
    """The unit, where the output needn't be ASCII."""
    return "\N{MULTIPLICATION SIGN}" if ratio.unit == "x" else ratio.unit


def target(ratio: Ratio, unit: str) -> str:
    bounds = {"at least": ratio.at_least, "at most": ratio.at_most}
    return " and ".join(f"{words} {bound:g}{unit}" for words, bound in bounds.items() if bound is not None)


def absences(bench: Bench) -> list[str]:
    figures = [item for comparison in bench.comparisons for item in comparison.seconds.items()]
    absent = {name: figure.reason for name, figure in figures if isinstance(figure, Missing)}
    for ratio in bench.ratios:
        if isinstance(ratio.figure, Missing) and ratio.figure.reason not in absent.values():
            absent[ratio.label] = ratio.figure.reason
    return [f"{name} is missing: {reason}" for name, reason in absent.items()]
