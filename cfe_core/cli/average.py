def average() -> None:
    """Average checkpoints."""
