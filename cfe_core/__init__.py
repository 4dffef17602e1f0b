"""Fused kernels and a lean trainer for translation models."""
