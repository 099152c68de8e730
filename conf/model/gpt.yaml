# A small GPT on the bytes of a text; by default, of the language reference that ships with Python.
#   python -m ckconf.train model=gpt model.args.layers=12 data.path=book.txt
kind: gpt
args:
  layers: 8
  width: 128
  heads: 4
  dropout: 0.0
