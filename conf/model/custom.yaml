# Your own model. The factory returns (model, loss, batches), where loss(model, batch) gives a scalar.
#   python -m ckconf.train model=custom model.factory=package.module:function
kind: custom
factory: null
args: {}                  # keyword arguments for the factory: model.args.depth=24
