"""The releases of torch that ckconf is tested on, and what an estimate has to know about each."""

import torch

OLDEST, NEWEST = (2, 11), (2, 16)
# Without the rest of the version, so that a nightly build counts as the release that it leads to.
INSTALLED = tuple(int(part) for part in torch.__version__.split(".")[:2])

# cuDNN's attention is passed over unless the dropout rate is a multiple of 1/16.
CUDNN_DROPOUT_IS_IN_SIXTEENTHS = INSTALLED >= (2, 12)
# A storage can be resized while it is marked as copy-on-write. Before, that broke it for good.
LAZY_COPIES_CAN_BE_RESIZED = INSTALLED >= (2, 16)
# The memory-efficient attention kernel takes keys and values that several query heads share.
EFFICIENT_ATTENTION_SHARES_HEADS = INSTALLED >= (2, 14)
# Each matmul allocates cuBLAS's workspace and frees it. Before, each thread and stream kept one for good.
BLAS_WORKSPACE_IS_PER_OP = INSTALLED >= (2, 15)
# On CUDA, group norm saves a contiguous copy of its input, which it makes before its kernel is called.
GROUP_NORM_SAVES_A_COPY = INSTALLED < (2, 14)
# CUDA's group norm works on a channels-last tensor as it is. Before, it needed a contiguous one.
GROUP_NORM_KEEPS_CHANNELS_LAST = INSTALLED >= (2, 15)
# The scalar of `mse_loss` and `smooth_l1_loss` lies in a storage as large as the input.
REDUCED_LOSS_KEEPS_STORAGE = INSTALLED < (2, 16)

# Otherwise autograd holds the gradients of a compiled graph's results until its backward ends.
GRAPHS_FREE_COTANGENTS = hasattr(torch.autograd.Function, "boxed_grads_call")
