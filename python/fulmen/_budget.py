"""The check of a memory budget."""


def checked_budget(name: str, budget: object) -> float:
    if isinstance(budget, bool) or not isinstance(budget, int | float):
        raise TypeError(f"{name} must be a fraction from 0 to 1 or a number of bytes, not {budget!r}")
    if not budget >= 0:
        raise ValueError(f"{name} must be a fraction from 0 to 1 or a number of bytes, not {budget!r}")
    return float(budget)
