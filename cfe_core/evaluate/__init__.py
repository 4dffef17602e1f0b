"""Translating with a trained model, and measuring the translations."""

COMET_MODEL = "Unbabel/wmt22-comet-da"  # here, so that `cfe --help` can name it without loading NumPy
