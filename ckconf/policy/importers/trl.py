"""TRL: the YAML or the flags of `trl sft`, `trl dpo` and their kin."""

from ckconf.policy.importers import transformers
from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.formats import COMMAND_KEY, IMPORT_KEY
from ckconf.policy.importers.rules import chunked_head
from ckconf.policy.schema import Rule

SIGNS = (
    f"{COMMAND_KEY}.trl",
    f"{IMPORT_KEY}.trl",
    *("/use_peft", "/dataset_mixture", "/dataset_text_field", "/dataset_train_split", "/assistant_only_loss"),
)
KEYS = ()
COMPLETE = ("/model_name_or_path",)


def rules(config: PeerConfig) -> list[Rule]:
    found = transformers.with_default(config, is_on=True)
    is_chunked = "chunked_nll" in config.names("loss_type")
    return [*found, chunked_head()] if is_chunked and chunked_head() not in found else found
