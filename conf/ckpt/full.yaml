# python -m ckconf.train +ckpt=full
# Costs about one more forward pass.
description: Recompute every block from its inputs.
rules:
  blocks:
    match: {role: block}
    mode: full
