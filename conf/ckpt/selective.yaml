# python -m ckconf.train +ckpt=selective
# Norms, activations and dropout hold much of a block's memory, and are cheap to run again.
description: Recompute only the cheap ops; keep matmuls, convolutions, attention and collectives.
rules:
  blocks:
    match: {role: block}
    mode: selective             # with no `keep`, all four families are kept
