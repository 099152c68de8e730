"""`compile: true`: a region's forward and backward as two compiled graphs, inside ckconf's own call.

`call` hands the module to torch's compiler, and what the graph saves to the call's `Keeper`, so offloading
and dropping act on it as on any saved tensor. `holding_call` guards its inputs and weights. `marking` tells
the compiler what to hold and what to compute again, by the same partition as `mode: selective`. `sums`
keeps it from holding every term of a sum. `store` has the graphs that a rule's like modules share.
An estimate compiles nothing: `foreseen` runs the mode itself, which holds the same.

A call is compiled whole or not at all. The compiler runs nothing until it has a graph, so a call that it
cannot take goes to its mode as if `compile` were off, and the region says why.
"""
