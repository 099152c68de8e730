"""Layers, lowest first -> one Policy."""

from dataclasses import dataclass, field
from typing import Any

from ckconf.policy.faults import Faults, Place, nearest, quote, suggest
from ckconf.policy.layer import Layer
from ckconf.policy.records import Setting
from ckconf.policy.scalars import INVALID
from ckconf.policy.schema import RULE, VALIDATE, WEIGHT_KEYS, Policy, Rule


@dataclass
class _Draft:
    """A rule while files are still being merged into it."""

    place: Place
    keys: dict[str, Setting] = field(default_factory=dict)

    @property
    def mode(self) -> str:
        return self._value("mode") or ("none" if self._only_places_weights else Rule.mode)

    @property
    def _only_places_weights(self) -> bool:
        """A head or an embedding is one layer, so recomputing it saves nothing."""
        is_one_layer = getattr(self._value("match"), "role", None) in ("head", "embedding")
        return is_one_layer and any(self._value(key) for key in WEIGHT_KEYS)

    def _value(self, key: str) -> Any:
        return self.keys[key].value if key in self.keys else None

    def misfits(self) -> list[str]:
        """The keys that are set, but do not apply to the mode."""
        return [
            name
            for name, key in RULE.keys.items()
            if key.modes
            and self.mode not in (*key.modes, INVALID)
            and name in self.keys
            and self.keys[name].value not in (RULE.fields[name].default, None, INVALID)
        ]


class Merger:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._rules: dict[str, _Draft] = {}
        self._validate: dict[str, Setting] = {}
        self._description: Setting | None = None
        self._has_gap = False

    def skip(self) -> None:
        """Note a layer that could not be read: what the later ones seem to lack may have been in it."""
        self._has_gap = True

    def add(self, layer: Layer) -> None:
        if rules := layer.settings.get("rules"):
            self._description = None  # it described other rules
            self._add_rules(rules, layer)
        if (validate := layer.settings.get("validate")) and validate.value is not INVALID:
            self._validate = {} if validate.value is None else self._validate | validate.value
        self._description = layer.settings.get("description", self._description)

    def policy(self, source: str) -> Policy:
        """The result, or PolicyError with every fault on record."""
        rules = () if self._has_gap else tuple(self._rule(*each) for each in self._rules.items())
        validate = VALIDATE.build(self._validate, Place(source), "validate", self._faults)
        self._faults.raise_if_any()
        settings: dict[tuple[str | None, str], Setting] = {(None, k): s for k, s in self._validate.items()}
        settings |= {(name, k): s for name, draft in self._rules.items() for k, s in draft.keys.items()}
        if self._description:
            settings[None, "description"] = self._description
        return Policy(
            rules=rules,
            description=(self._description and self._description.value) or "",
            validate=validate,
            source=source,
            _origins={key: setting.place for key, setting in settings.items()},
        )

    def _add_rules(self, rules: Setting, layer: Layer) -> None:
        if rules.value is INVALID:
            self.skip()
        elif rules.value is None:
            self._rules.clear()
        else:
            for name, rule in rules.value.items():
                if rule.value is None:
                    self._remove(name, rule.place, layer)
                elif rule.value is not INVALID:
                    self._update(name, rule)

    def _remove(self, name: str, place: Place, layer: Layer) -> None:
        # A mapping that Hydra has composed still holds the null, but no longer the rule or `defaults`.
        composed = layer.place.line is None and "defaults" not in layer.settings
        if self._rules.pop(name, None) is None and not composed and not self._has_gap:
            hint = suggest(name, self._rules) if self._rules else "Indent the rule's keys under its name."
            self._faults.add(place, f"rules: {quote(name)} is null, but no such rule is inherited. {hint}")

    def _update(self, name: str, rule: Setting) -> None:
        draft = self._rules.setdefault(name, _Draft(rule.place))
        mode_before = draft.mode
        draft.keys |= rule.value
        if draft.mode != mode_before:
            for key in set(draft.misfits()) - rule.value.keys():
                del draft.keys[key]

    def _rule(self, name: str, draft: _Draft) -> Rule:
        for key in draft.misfits():
            modes = " or ".join(RULE.keys[key].modes or ())
            self._faults.add(
                draft.keys[key].place,
                f"rules.{name}: '{key}' does not apply to mode {draft.mode}. Use mode {modes}, or remove it.",
            )
        if "match" not in draft.keys:
            others = [other for other, each in self._rules.items() if "match" in each.keys]
            if close := nearest(name, others):
                message = f"rules.{name}: the key 'match' is missing. Did you mean the rule {quote(close)}?"
                self._faults.add(draft.place, message)
                return INVALID
        keys = draft.keys | {"mode": Setting(draft.mode, draft.place)}
        return RULE.build(keys, draft.place, f"rules.{name}", self._faults, name=name)
