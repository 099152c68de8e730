"""What torch does on a CUDA device, as far as memory goes, worked out with no GPU."""
