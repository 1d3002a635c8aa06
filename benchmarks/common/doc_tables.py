"""Write figures as the tables in docs/ have them."""

from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]]) if lines[1:] else ""


def figure(value: float) -> str:
    """About three digits, and no exponent."""
    decimals = sum(value < bound for bound in (99.95, 9.995, 0.0995))
    return f"{value:,.{decimals}f}"


def seconds(timed: dict) -> str:
    """The median, with the range where there were repeats."""
    times = timed["seconds"]
    return figure(timed["median_seconds"]) + f" ({figure(min(times))} to {figure(max(times))})" * (len(times) > 1)
