# python -m ckconf.train +ckpt=none
description: Recompute nothing. The baseline to compare with.
rules:
  blocks:
    match: {role: block}
    mode: none
    optional: true              # a model need not have blocks to be left alone
