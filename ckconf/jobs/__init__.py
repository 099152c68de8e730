"""The models, data and training loop that the command line runs."""
