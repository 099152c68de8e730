# python -m ckconf.train +ckpt=offload
# For a GPU: on a CPU the inputs are in host memory already, and this equals `full`.
# It sets no mode, so it combines: `defaults: [selective, offload]`.
description: Recompute every block, and move its inputs to host memory until backward.
rules:
  blocks:
    match: {role: block}
    offload: cpu
