# python -m ckconf.train +ckpt=compiled
# It sets no mode, so it combines: `defaults: [selective, compiled]`.
description: Recompute every block, and compile it with torch.compile.
rules:
  blocks:
    match: {role: block}
    compile: true
