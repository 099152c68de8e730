# An image classifier from timm.
#   python -m ckconf.train model=timm model.name=resnet18.a1_in1k data.path=photos/
kind: timm
name: null
pretrained: true
args: {}                  # for timm.create_model: model.args.drop_path_rate=0.1
