"""`mode: selective`: hold the results of chosen ops, and run the ops in between again, without `forward`.

The `tape` gives each dropped tensor one of the `recipes`: its op, with that call's own arguments. In a
region's first call a `recorder` sees every op, and leaves a `route`. Later calls are held against it by a
`follower`, which shows the tape only the ops that will run again, and goes back to recording from the first
function that differs.
"""
