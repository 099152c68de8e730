"""Who gets what: a policy and a model give an `Assignment`. Nothing is changed."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ckconf.errors import CkconfError, PolicyError
from ckconf.notes import Note, NoteKind
from ckconf.policy import Policy, Rule
from ckconf.runtime.spec import GroupPlace, KeptOps, RegionSpec
from ckconf.transform.assignment import Assignment, Ruling, counted
from ckconf.transform.folding import summarize_names
from ckconf.transform.keep import DEFAULT_KEEP, keep_label, relative_names, resolve_keep
from ckconf.transform.matching import Matcher, by_parent
from ckconf.transform.nearest import nearest, why_no_match
from ckconf.transform.own_checkpointing import find_own_checkpointing, torch_wrapper_notes
from ckconf.transform.parts import is_stock_layer
from ckconf.transform.tree import Node, build_tree

_OPTIONAL_HINT = "With `optional: true` a rule may come to nothing."


def assign(model: nn.Module, policy: Policy) -> Assignment:
    """Raises `PolicyError` if the policy does not fit the model."""
    if not isinstance(model, nn.Module):
        raise CkconfError(f"model must be a torch.nn.Module, not an instance of {type(model).__name__}.")
    return _Decision(model, policy).assignment()


class _Decision:
    def __init__(self, model: nn.Module, policy: Policy) -> None:
        self.model = model
        self.policy = policy
        self.root = root = build_tree(model)
        self.matcher = Matcher(root)
        self.warnings: list[str] = []
        self.remarks: list[str] = []
        self.rule_order = {rule.name: place for place, rule in enumerate(policy.rules)}
        self.selected = {rule.name: self._select(rule) for rule in policy.rules}
        self.deciding = {node: rule for rule in policy.rules for node in self.selected[rule.name]}
        # A shared module is hidden only if every path to it is.
        self.visible = set(root.walk(lambda node: not self._hides(node)))

    def assignment(self) -> Assignment:
        placements: dict[Node, Ruling] = {}
        for rule in self.policy.rules:
            taken = [n for n in self.selected[rule.name] if self.deciding[n] is rule and n in self.visible]
            if taken:
                placements.update(zip(taken, self._place(rule, taken), strict=True))
            elif self.selected[rule.name]:
                self._report_displaced(rule)
        recomputed = {node for node, placement in placements.items() if placement.rule.mode != "none"}
        own = find_own_checkpointing(self.root, recomputed)
        replaced = f"{own}. The policy takes its place, so that nothing is recomputed twice."
        if own.offloads and all(placement.rule.offload == "none" for placement in placements.values()):
            self.warnings.append(
                "the model's own checkpointing offloads its inputs, and the policy in its place does not. "
                "To go on offloading, put `offload: cpu` on the rule, or add `offload` to `defaults`."
            )
        self.warnings += torch_wrapper_notes(self.model, self.root, recomputed)
        return Assignment(
            policy=self.policy,
            placements=tuple(placements[node] for node in self.matcher.nodes if node in placements),
            warnings=(Note(NoteKind.REPLACED, replaced),) * bool(own.switches)
            + tuple(Note(NoteKind.POLICY, text) for text in self.warnings),
            remarks=tuple(Note(NoteKind.OPTIONAL, text) for text in self.remarks),
            own_checkpointing=own,
            roles=self.matcher.roles,
        )

    def _select(self, rule: Rule) -> list[Node]:
        with self._blaming(rule, "match"):
            matches = self.matcher.match(rule.match)
        with self._blaming(rule, "select"):
            selected = self.matcher.select(matches, rule.select, lenient=rule.optional)
        if selected:
            return selected
        if rule.optional:
            self._report(rule, "matches no module." if not matches else "selects none of its matches.")
            return []
        if not matches:
            raise self._error(rule, "match", f"matches no module. {why_no_match(rule.match, self.matcher)}")
        found = f"{counted(len(matches), 'module')} ({_names(matches)})"
        raise self._error(rule, "select", f"matches {found}, and `select` leaves none. {_OPTIONAL_HINT}")

    def _hides(self, node: Node) -> bool:
        rule = self.deciding.get(node)
        return rule is not None and rule.places_activations and not rule.nested

    def _hider(self, node: Node) -> Node:
        while node not in self.visible and node.parent:
            node = node.parent
        return node

    def _report_displaced(self, rule: Rule) -> None:
        """For a rule that selects modules and is left with none."""
        selected = self.selected[rule.name]
        overriding = {self.deciding[node].name for node in selected} - {rule.name}
        hiding = {self.deciding[self._hider(node)].name for node in selected if self.deciding[node] is rule}
        order = self.rule_order

        def listed(names: set[str]) -> str:
            return " and ".join(f"rule '{name}'" for name in sorted(names, key=order.__getitem__))

        if not overriding and all(order[name] < order[rule.name] for name in hiding) and not rule.optional:
            raise self._error(
                rule,
                "match",
                f"is hidden entirely: {_names(selected)} would lie inside the regions of {listed(hiding)}. "
                f"Set `nested: true` on {listed(hiding)} for regions inside its own, or take it off those "
                "modules with `select` or `mode: none`.",
            )
        causes = [f"overridden by {listed(overriding)}"] if overriding else []
        causes += [f"hidden by the regions of {listed(hiding)}"] if hiding else []
        self._report(rule, f"has no effect: it is {' or '.join(causes)} on {_names(selected)}.")

    def _place(self, rule: Rule, nodes: list[Node]) -> list[Ruling]:
        groups, keeps = self._groups(rule, nodes), self._keeps(rule, nodes)
        if rule.mode == "tiled" and not rule.optional:
            self._refuse_attention(rule, nodes)
        if self._recomputes_bare_blocks(rule, nodes):
            self._report(
                rule,
                f"finds no larger repeated unit than the single layers {_names(nodes)}. A region keeps its "
                "input, so it saves memory only where a module holds several layers.",
            )

        def spec(node: Node) -> RegionSpec:
            return RegionSpec(
                path=node.name,
                rule=rule.name,
                mode=rule.mode,
                keep=keeps[node],
                offload=rule.offload,
                offload_weights=rule.offload_weights,
                offload_optimizer=rule.offload_optimizer,
                group=groups.get(node),
                drop_output=rule.drop_output,
                compile=self._is_compiled(node),
                rows=rule.rows,
                optional=rule.optional,
            )

        return [
            Ruling(
                name=node.name,
                type=node.cls.__name__,
                rule=rule,
                module=node.module,
                spec=spec(node) if rule.makes_regions else None,
            )
            for node in nodes
        ]

    def _is_compiled(self, node: Node | None) -> bool:
        """A region with others inside it hands its `compile` down to them."""
        while node is not None and not (node in self.deciding and self.deciding[node].compile):
            node = node.parent
        return node is not None

    def _refuse_attention(self, rule: Rule, nodes: list[Node]) -> None:
        # Whatever else mixes its rows is refused when it first runs.
        if nodes := [node for node in nodes if node in self.matcher.roles.players("attention")]:
            raise self._error(
                rule,
                "mode",
                f"cannot tile {_names(nodes)}: attention mixes its tokens, so it needs them all at once. "
                "Use `mode: full` for it, or tile the projections inside it.",
            )

    @staticmethod
    def _recomputes_bare_blocks(rule: Rule, nodes: list[Node]) -> bool:
        drops_inputs = rule.group is not None or rule.drop_output or rule.offload != "none"
        recomputes_blocks = rule.match.role == "block" and rule.mode != "none"
        return recomputes_blocks and not drops_inputs and all(map(is_stock_layer, nodes))

    def _groups(self, rule: Rule, nodes: list[Node]) -> dict[Node, GroupPlace]:
        if rule.group in (None, 1):
            return {}
        places = {}
        for siblings in by_parent(nodes).values():
            size = rule.group if isinstance(rule.group, int) else math.ceil(math.sqrt(len(siblings)))
            for start in range(0, len(siblings), size):
                if len(run := siblings[start : start + size]) > 1:
                    for position, node in enumerate(run):
                        places[node] = GroupPlace(name=run[0].name, position=position, size=len(run))
        if not places:
            self._report(
                rule, f"forms no group, which saves nothing: no two of {_names(nodes)} share a parent."
            )
        return places

    def _keeps(self, rule: Rule, nodes: list[Node]) -> dict[Node, tuple[KeptOps, ...]]:
        if rule.mode != "selective" or rule.keep is None:
            return dict.fromkeys(nodes, DEFAULT_KEEP if rule.mode == "selective" else ())
        keeps: dict[Node, tuple[KeptOps, ...]] = defaultdict(tuple)
        for entry in rule.keep:
            with self._blaming(rule, "keep"):
                resolved = {node: resolve_keep(entry, node, self.matcher.fullmatch) for node in nodes}
            for node, kept in resolved.items():
                keeps[node] += (kept,) if kept else ()
            if not any(resolved.values()):
                closest = ", ".join(nearest(entry.inside or "", relative_names(nodes[0]))) or "none"
                self._report(
                    rule,
                    f"has a `keep` entry that keeps nothing: {keep_label(entry)}. `in` must match a "
                    f"submodule's whole name relative to the region; nearest: {closest}.",
                )
        return keeps

    def _report(self, rule: Rule, finding: str) -> None:
        note = f"rule '{rule.name}' {finding}"
        if not rule.optional:
            self.warnings.append(note)
        elif rule.makes_regions:
            self.remarks.append(note)

    def _error(self, rule: Rule, key: str, fault: str) -> PolicyError:
        origin = self.policy.origin(rule.name, key)
        return PolicyError(f"{origin}: rule '{rule.name}' {fault}")

    @contextmanager
    def _blaming(self, rule: Rule, key: str) -> Iterator[None]:
        """Adds the file and the rule to an error that knows neither."""
        try:
            yield
        except PolicyError as error:
            raise self._error(rule, key, f"has a `{key}` that cannot be used: {error}") from None


def _names(nodes: list[Node]) -> str:
    return summarize_names(node.name for node in nodes)
