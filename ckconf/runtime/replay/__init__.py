"""One snapshot and one check, for every mode that calls `forward` again.

A `Snapshot` notes all that a call can read. A walk (`walk`, `scope`) finds the objects, which `objects`
copies shallowly. Tensors get a `guard`, which copies one only if it changes, and generators are in
`randomness`. A replay runs with all of that put back, and then the present returns, even after Ctrl-C.

No walk reaches everything, so no replay is trusted. Each is compared with its first run by a `sample`, and
by a `transcript` where the first run leaves no graph. On a `schedule`, a `comparison` of fingerprints covers
every element. `noise` alone says how far two runs may differ.

The rules:
- What a region has learnt (`habits`) decides only what is copied beforehand, never what is right.
- A snapshot keeps no activation alive. Inputs go to the call's `Keeper`, and arguments are held weakly.
- Outside a full check, nothing waits for an accelerator.
"""
