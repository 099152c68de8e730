# python -m ckconf.train +ckpt=nested
# For when one block's activations are too much: backward holds its attention's or its MLP's, never both.
description: Recompute every block, and its attention and MLP separately inside it.
rules:
  blocks:
    match: {role: block}
    nested: true
  attention:
    match: {role: attention}
    optional: true              # a ResNet has none
  mlp:
    match: {role: mlp}
    optional: true
