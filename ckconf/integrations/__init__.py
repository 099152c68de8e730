"""A policy in other people's trainers: adapters that tell `supervision` of their batches and steps.

Where a trainer's own loss can be called, that is what is estimated. Where it cannot, `steps` takes the
models' calls for it. Each module imports its own library, so this one imports none.
"""
