"""Compilers that a test needs. Without one it is skipped, except in CI, where that would hide a gap."""

import os
import shutil

import pytest


def needs(program):
    """The program's path."""
    if found := shutil.which(program):
        return found
    if os.environ.get("CFE_CI"):
        pytest.fail(f"CI needs {program}")
    return pytest.skip(f"needs {program}")
