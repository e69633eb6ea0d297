"""Validation of arguments that are counts."""

from numbers import Integral


def require_count(name: str, count: object, minimum: int = 1) -> None:
    if not (isinstance(count, Integral) and int(count) >= minimum):
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {count!r}")
