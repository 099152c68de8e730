# An image classifier from torchvision.
#   python -m ckconf.train model=torchvision model.name=densenet121 model.pretrained=false
kind: torchvision
name: null
pretrained: true
args: {}                  # for torchvision.models.get_model: model.args.dropout=0.1
