# python -m ckconf.train +ckpt=disk
# The directory is a setting of the run, not of the policy.
# It sets no mode, so it combines: `defaults: [none, disk]` moves all activations and recomputes nothing.
description: Recompute every block, and move its inputs to disk until backward.
rules:
  blocks:
    match: {role: block}
    offload: disk
