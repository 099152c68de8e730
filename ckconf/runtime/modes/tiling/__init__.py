"""What `tiled` and `chunked_loss` share. A row is one token: an index into all axes but the last."""
