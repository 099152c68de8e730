"""Holds a whole run of training to its policy's limits, whoever owns the loop.

`ckconf train`, the callbacks and `ckconf run` are adapters: each describes what is on the device as a
`Training`, and tells one `Supervisor` of every batch and of the end of every step.

A batch is estimated before it runs, unless an earlier `Forecast` shows that it is within the limits. That
holds for training, evaluation and generation alike. The `RunMeter` reads the real allocator from start to
end, which catches what no estimate sees. Both kinds of figure go into the `Record`, which judges them by
`memory.Limits`, and gives the report from which every summary is made.

Supervision changes nothing that the script can see. Its loss code runs muted and on copies, and its own
counter of peak memory is read but never reset. The record and the meter hold no model, so they outlive one
that the script deletes.
"""
