"""Runs a step on tensors without data, and notes when each storage comes and goes.

`fake_model` makes a copy of the model, the step and all that they reach (`copier`), with shape tensors in
place of their tensors. Only that copy runs, so the user's program is not changed and nothing has to be put
back. `patches` has what a trace changes in torch and other libraries, and refuses a write to a real tensor
that the step reaches past the copy.

`tracer` is the dispatch mode. It looks each op up in `kernels`, books its results in the `ledger`, and works
out `values` only where the model reads one. `trace` runs the step and reads the ledger.
"""
