"""Inside a script that `ckconf run` started: finds the model that it trains, and supervises that.

`attach` is all that loads before the script. The rest waits for the script's own `import torch`.
"""
