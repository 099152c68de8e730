"""Measurements behind the figures in docs/. Run them from the repository's root with `python -m`."""
