"""The self-check: which calls have their recomputation compared with their first run, and how."""
