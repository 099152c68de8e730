"""What `tiled` and `chunked_loss` share: showing that a call treats each row by itself, and running tiles.

Nothing is carried over from an earlier call on trust. Each call is traced on blanks, which have its real
shapes and no data, inside its snapshot, so the trace leaves no mark. That gives the call's ops, the weights
that it trains, its dropouts and its result's layout. Whether those exact ops keep rows apart is studied
once, on a few rows. A custom op or a Triton kernel among them is tried on random rows (`opaque`).
Then every tile, forward and backward, must call the functions that the trace called.

Whatever stands in the way raises `Untileable`, and the call runs whole.
"""
