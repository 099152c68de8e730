"""What can be found wrong with a policy without a model."""

from collections.abc import Iterator

from ckconf.errors import PolicyError
from ckconf.policy.faults import printable
from ckconf.policy.loader import Folders, PolicyLike, load_policy
from ckconf.policy.patterns import fullmatch
from ckconf.policy.schema import Policy

# Names as long as real ones, on which a regex that backtracks without end shows it.
_PROBES = (
    "model.language_model.decoder.layers.10.self_attn.q_proj.lora_dropout.default",
    "transformers.models.llama.modeling_llama.LlamaDecoderLayer",
)


def find_faults(policy: PolicyLike, search_dirs: Folders = ()) -> list[str]:
    """Every fault of a policy and of the files that it extends, a line each."""
    try:
        loaded = load_policy(policy, search_dirs=search_dirs)
    except PolicyError as error:
        return str(error).splitlines()
    for rule, key, pattern in _patterns(loaded):
        try:
            for probe in _PROBES:
                fullmatch(pattern, probe)
        except PolicyError as error:  # only the first, since each takes the whole time limit
            return [printable(f"{loaded.origin(rule, key, line=True)}: rules.{rule}.{key}: {error}")]
    return []


def _patterns(policy: Policy) -> Iterator[tuple[str, str, str]]:
    for rule in policy.rules:
        yield from (
            (rule.name, "match", pattern) for pattern in (rule.match.name, rule.match.type) if pattern
        )
        yield from ((rule.name, "keep", keep.inside) for keep in rule.keep or () if keep.inside)
