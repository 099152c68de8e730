# A small ResNet of bottleneck blocks; by default, on generated pictures of stripes.
#   python -m ckconf.train model=resnet data.path=photos/
kind: resnet
args:
  depths: [3, 3, 3]       # blocks in each stage
  width: 16               # channels inside the first stage's blocks
