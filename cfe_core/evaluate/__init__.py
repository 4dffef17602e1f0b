"""Translating with a trained model, and measuring the translations."""
