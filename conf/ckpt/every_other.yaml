# python -m ckconf.train +ckpt=every_other
# It sets no mode, so it combines: `defaults: [selective, every_other]`.
description: Recompute blocks 0, 2, 4, ... for about half the saving and half the cost of full.
rules:
  blocks:
    match: {role: block}
    select: {every: 2}
