import torch

from ckconf.runtime.replay.probe import HostCopy


def test_copies_of_a_large_tensor_are_shared_only_while_it_has_the_same_values():
    mask = torch.zeros(2048, 2048)
    first, second, of_a_view = HostCopy(mask), HostCopy(mask), HostCopy(mask.mT)
    assert first.contents() is second.contents() is not of_a_view.contents()
    before = HostCopy(mask)
    mask.data[5, 7] = 1  # which leaves the version as it was
    assert (before.contents().sum(), HostCopy(mask).contents().sum()) == (0, 1)
