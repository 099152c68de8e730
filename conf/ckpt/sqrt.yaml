# python -m ckconf.train +ckpt=sqrt
# For deep models, where even one input a block is too much (Chen et al. 2016, arXiv 1604.06174).
description: Recompute every block, and keep one input for each run of sqrt(n) blocks.
rules:
  blocks:
    match: {role: block}
    group: sqrt
