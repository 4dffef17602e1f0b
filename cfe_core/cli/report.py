def report() -> None:
    """Plot runs side by side."""
