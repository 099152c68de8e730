# The starting point: copy it to conf/ckpt/policy.yaml in your project, and edit it.
#   python -m ckconf.train +ckpt=policy     train with it
#   ckconf explain +ckpt=policy             see which modules each rule takes
#   ckconf check conf/ckpt/policy.yaml      find mistakes, with no model
version: 1
description: The commented starting point. Recomputes every block.

# Policies to merge first: names, pack:name, or paths relative to this file.
# defaults: [selective]

rules:                          # the last rule that selects a module decides
  blocks:
    match:                      # every key must hold; a regex matches the whole string
      role: block               # or attention, mlp, experts, norm, activation
      # name: 'model\.layers\.\d+'
      # type: '.*DecoderLayer'
      # trainable: true
    # select: {first: 8}        # or last, every (with offset), indices, fraction
    mode: full                  # or selective, reentrant, none
    offload: none               # or cpu, disk: where what is still held waits for backward
    # group: sqrt               # or N: each run of N blocks keeps one input
    # nested: true              # other rules may wrap modules inside these

  # The last blocks are the first that backward frees, so keep more there.
  # tail:
  #   match: {role: block}
  #   select: {last: 2}
  #   mode: selective
  #   keep: [attention, matmul]

# Checked against the estimate before the first step.
# validate:
#   budget: 24GiB               # the peak plus the reserve may not exceed this
#   reserve: 2GiB               # the CUDA context and fragmentation
#   min_saving: 30%             # off the peak without a policy
#   tolerance: 5%               # between the estimate and the measured peak
