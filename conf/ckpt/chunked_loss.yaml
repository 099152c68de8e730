# python -m ckconf.train +ckpt=chunked_loss
# Once the blocks are recomputed, a language model's peak is its logits.
# It sets no mode for the blocks, so it combines: `defaults: [selective, chunked_loss]`.
description: Recompute every block, and run the loss on a few rows of the logits at a time.
rules:
  blocks:
    match: {role: block}
  head:
    match: {role: head}
    mode: chunked_loss
