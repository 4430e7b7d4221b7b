"""When answers count as labels: they are short, and few enough that each comes again."""

MAX_LABELS = 256
_MAX_TOKENS = 32


def are_labels(distinct: int, rows: int, longest: int) -> bool:
    """`longest` is in tokens, without the stop token."""
    return distinct <= min(MAX_LABELS, rows // 2) and longest <= _MAX_TOKENS
