"""The whole method in miniature, offline: `cfe demo`."""
