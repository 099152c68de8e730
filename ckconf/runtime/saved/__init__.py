"""What autograd holds for backward: where it waits, and how a dropped tensor is made again.

Saved-tensor hooks hand each tensor to a `Packer`, which returns something `Held`. A region's `Keeper` leaves
it in place, offloads it, passes it to the region around, or drops it if another region has offered to make it
again. Hooks switch off autograd's own test for writes in place, so whatever holds a tensor tests its version.
"""
