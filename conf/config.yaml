# The settings of every verb. Change any of them on the command line:
#   python -m ckconf.train +ckpt=full model=resnet data.batch_size=32
defaults:
  - _self_
  - model: gpt
  - ckpt: policy          # a name, or the path of a policy file

model:
  dtype: null             # of the weights: float32, bfloat16 or float16; null is float32, or a factory's own
  quantize: null          # nf4 or int8: every Linear but the head, frozen (needs bitsandbytes)
  freeze: null            # a regex for the whole name of parameters, or of modules, that don't train
  lora:
    r: null               # a rank trains LoRA adapters alone (needs peft)
    targets: null         # the names that adapted modules end in, or one regex; null is every Linear
    alpha: null           # null is twice the rank

data:
  path: null              # a UTF-8 text or JSON Lines file, or a folder with a subfolder of images for each class
  field: text             # of each JSON record
  batch_size: 8           # per rank
  seq_len: 128
  image_size: null        # null is the model's own
  images: null            # in each example, to estimate a vision-language model with its vision tower

train:
  steps: 50
  optimizer: adamw        # adamw, adamw_fused, adamw_8bit, adam, adafactor, muon, sgd, or none
  lr: null                # null is 5e-5 for pretrained weights, else 1e-3
  accumulate: 1           # batches per step
  max_grad_norm: null     # clip the gradients to this norm
  precision: fp32         # bf16 and fp16 run under autocast
  device: auto            # a GPU if there is one; or cpu, cuda, cuda:1
  seed: 0
  verify: false           # first compare a step with the policy and one without
  save: null              # where the trained weights go; true is weights.pt in the run directory
  offload_dir: null       # for `offload: disk` and `offload_weights: disk`; null is the system's temporary directory

parallel: null            # ddp or fsdp; to train so, start with torchrun
world_size: null          # the ranks to estimate for; null is as many as are running
tensor_parallel: 1        # the ranks that split each layer, by transformers' plan; FSDP shards over the rest
fsdp:
  param_dtype: null       # bf16 gathers the weights, and computes, in that; null is model.dtype
  reduce_dtype: null      # of the gradients as they are reduced; null is param_dtype
  reshard: true           # false keeps each block's weights from its forward to its backward
  replicas: 1             # hybrid sharding: this many groups of ranks each hold the whole model
  no_sync: false          # true reduces once a step, and holds whole gradients between its batches

target: null              # the device to estimate for: cpu, cuda or a card, such as h100; null is train.device
capacity: null            # what torch's allocator may take; null is the card's
allocator: null           # a PYTORCH_CUDA_ALLOC_CONF string to estimate for; null is this process's

budget: null              # 12GiB, a card, or 50% of the peak with no policy
reserve: null             # the part of the budget left for what is not a tensor
solver: null              # plan: `chen` is the baseline of Chen et al.
offload: null             # plan: cpu or disk lets it offload, and none forbids it; null is only if it must
offload_weights: null     # plan: likewise for frozen weights
offload_optimizer: null   # plan: likewise cpu or none, for gradients and optimizer state
tiling: null              # plan: likewise true or false, for tiles and a chunked loss, which round otherwise
compile: false            # plan: for compiled blocks

policies: []              # compare: names or paths; empty is every one that `ckconf list` shows
measure: false            # compare: also run a real step under each

format: text              # or json
report: null              # FILE.html: also write a page of charts (needs matplotlib)
strict: false             # fail on any of ckconf's warnings

hydra:
  job:
    name: train
  # Standard output is for results.
  hydra_logging:
    handlers:
      console:
        stream: ext://sys.stderr
  job_logging:
    handlers:
      console:
        stream: ext://sys.stderr
        level: WARNING
  help:
    app_name: ckconf
    header: |
      usage: ckconf train|explain|estimate|verify|plan|compare [KEY=VALUE ...]
             python -m ckconf.train [KEY=VALUE ...] [--multirun]

      Choose a policy with ckpt=NAME or ckpt=FILE, and change a key of it with
      ckpt.rules.blocks.mode=selective or ckpt.validate.fits=h100.
      `ckconf --help` lists the verbs.
