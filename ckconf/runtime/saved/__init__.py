"""What autograd holds for backward: where it waits, and how a dropped tensor is made again."""
