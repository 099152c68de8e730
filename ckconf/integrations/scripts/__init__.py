"""Inside a script that `ckconf run` started: finds the models that it trains, and supervises them.

`attach` is all that loads before the script. The rest waits for the script's own `import torch`. `watch`
joins a known trainer through its callbacks, and `loop` follows a loop of the script's own. Each process
hands its reports to the command through the `exchange`.
"""

FOLDER_VARIABLE = "CKCONF_RUN"
