"""The CFE paper's comparison, from prepared data to its tables and figures."""

from cfe_core.comparison.experiment import Comparison

__all__ = ["Comparison"]
