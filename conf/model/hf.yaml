# A model from transformers.
#   python -m ckconf.train model=hf model.name=distilbert/distilgpt2 data.path=book.txt
kind: hf
name: null                # an ID on huggingface.co, or a folder
pretrained: true          # false needs only config.json
task: null                # causal-lm, masked-lm, seq2seq-lm or image-classification; null asks the config
args: {}                  # changes to the config: model.args.num_hidden_layers=4
