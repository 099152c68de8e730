"""Turns a rule's `keep` into what the runtime reads, for one region."""

from collections.abc import Callable

from ckconf.policy import FAMILIES, Keep
from ckconf.runtime.spec import KeptOps
from ckconf.transform.tree import Node, build_tree, has_forward

DEFAULT_KEEP = (KeptOps(ops=frozenset(FAMILIES)),)


def resolve_keep(entry: Keep, region: Node, fullmatch: Callable[[str, str], bool]) -> KeptOps | None:
    """None if the entry's `in` names nothing in this region."""
    inside = None
    if entry.inside is not None and not fullmatch(entry.inside, ""):
        inside = _submodules(entry.inside, region, fullmatch)
        if not inside:
            return None
    return KeptOps(ops=frozenset(entry.ops), inside=inside, every=entry.every or 1, label=keep_label(entry))


def keep_label(entry: Keep) -> str:
    """The entry as YAML would give it."""
    ops = entry.ops[0] if len(entry.ops) == 1 else f"[{', '.join(entry.ops)}]"
    narrowing = [f"in: '{entry.inside}'"] if entry.inside is not None else []
    narrowing += [f"every: {entry.every}"] if entry.every is not None else []
    return f"{{ops: {ops}, {', '.join(narrowing)}}}" if narrowing else ops


def relative_names(region: Node) -> list[str]:
    return [name for node in build_tree(region.module).walk() for name in node.names if name]


def _submodules(pattern: str, region: Node, fullmatch: Callable[[str, str], bool]) -> tuple[str, ...]:
    """The real paths, wrappers' segments included, of the outermost modules that the pattern covers."""
    found = []
    for node in build_tree(region.module).outermost(
        lambda n: any(fullmatch(pattern, name) for name in n.names)
    ):
        # A container is never called, so it stands for its members.
        found += [node] if has_forward(node.module) else node.outermost(lambda n: has_forward(n.module))
    paths = {module: path for path, module in region.module.named_modules()}
    return tuple(paths[node.module] for node in found)
