# python -m ckconf.train +ckpt=offload_weights model=hf model.name=FOLDER model.lora.r=16
# For a GPU: on a CPU the weights are in host memory already, and only `offload_weights: disk` frees any.
# It sets no mode, so it combines: `defaults: [long_context, offload_weights]`.
description: Recompute every block, and keep the frozen weights in host memory between their uses.
rules:
  blocks:
    match: {role: block}
    offload_weights: cpu
  embedding:
    match: {role: embedding}
    offload_weights: cpu
    optional: true              # a diffusion model has neither
  head:
    match: {role: head}
    offload_weights: cpu
    optional: true
