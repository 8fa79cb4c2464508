"""The error type for invalid data and options."""

MAX_REPORTED_PROBLEMS = 10


class InputError(ValueError):
    """Invalid data or options. The command line prints the message without a traceback."""


def raise_all(problems: list[str]) -> None:
    """Raise one `InputError` that lists `problems`, unless the list is empty."""
    if problems:
        omitted_count = len(problems) - MAX_REPORTED_PROBLEMS
        suffix = [f"... and {omitted_count} more"] if omitted_count > 0 else []
        raise InputError("\n".join(problems[:MAX_REPORTED_PROBLEMS] + suffix))


def check_range(name: str, value: float | None, low: float, high: float | None = None) -> None:
    """Raise `InputError` unless `value` is None or `low <= value <= high`."""
    if value is not None and not (low <= value and (high is None or value <= high)):
        expected = f">= {low}" if high is None else f"in [{low}, {high}]"
        raise InputError(f"{name} must be {expected}, got {value}")
