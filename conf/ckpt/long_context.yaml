# python -m ckconf.train +ckpt=long_context
# A module that cannot be tiled, such as a mixture of experts, runs whole and says so.
description: The least memory for each token. Chunks the loss, offloads blocks' inputs, and tiles what it can.
rules:
  blocks:
    match: {role: block}
    nested: true
    offload: cpu
  attention:                    # `full` costs attention a third run, and seldom pays where a block has one
    match: {role: attention}
    mode: none
    nested: true
    optional: true
  paired_attention:             # else both would hold their activations at once
    match: {role: paired_attention}
    nested: true
    optional: true
  adapters:                     # a bare projection holds only its input as it is
    match: {type: '(?i).*(peft|lora).*linear\w*'}
    mode: tiled
    optional: true
  norms:                        # by type, for the one after the last block too
    match: {type: '(?i).*(rms|layer)_?norm(gated)?'}
    mode: tiled
    optional: true
  mlp:
    match: {role: mlp}
    mode: tiled
    optional: true
  head:
    match: {role: head}
    mode: chunked_loss
    optional: true              # a diffusion model has none
