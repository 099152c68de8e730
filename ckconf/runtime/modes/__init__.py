"""The modes that run a module on a few rows at a time."""
