"""Running a step on tensors that have no data, and watching each op, storage and module."""
