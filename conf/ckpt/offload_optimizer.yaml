# python -m ckconf.train +ckpt=offload_optimizer model=hf model.name=FOLDER
# For a GPU: on a CPU the gradients and the optimizer's state are in host memory already.
# It sets no mode, so it combines: `defaults: [chunked_loss, offload_weights, offload_optimizer]`.
description: Recompute every block, and keep the gradients and the optimizer's state in host memory.
rules:
  blocks:
    match: {role: block}
    offload_optimizer: cpu
  embedding:
    match: {role: embedding}
    offload_optimizer: cpu
    optional: true              # a diffusion model has neither
  head:
    match: {role: head}
    offload_optimizer: cpu
    optional: true
