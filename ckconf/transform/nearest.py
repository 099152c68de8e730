"""Says why a `match` found nothing, and what it may have meant."""

import difflib
import fnmatch
import re
from collections.abc import Iterable
from dataclasses import fields

from ckconf.policy import Match, fullmatch, glob_to_regex
from ckconf.transform.folding import summarize_names
from ckconf.transform.matching import Matcher
from ckconf.transform.roles import ROLES
from ckconf.transform.tree import Node, has_forward


def why_no_match(match: Match, matcher: Matcher) -> str:
    if containers := [node for node in matcher.nodes if matcher.holds(match, node)]:
        return _only_containers(containers)
    given = {key.name: value for key in fields(match) if (value := getattr(match, key.name)) is not None}
    alone = {key: matcher.match(Match(**{key: value})) for key, value in given.items()}
    callable_nodes = [node for node in matcher.nodes if has_forward(node.module)]
    if all(alone.values()):
        each = "; ".join(f"{key}: {_quoted(given[key])} matches {_describe(alone[key])}" for key in given)
        return f"All keys of `match` must hold for the same module, and {each}."
    reasons = []
    if match.name is not None and not alone["name"]:
        reasons.append(_why_no_name(match.name, callable_nodes))
    if match.type is not None and not alone["type"]:
        reasons.append(_why_no_type(match.type, callable_nodes))
    if match.role is not None and not alone["role"]:
        reasons.append(_why_no_role(match.role, matcher, callable_nodes))
    if match.trainable is not None and not alone["trainable"]:
        subject = "no" if match.trainable else "every"
        reasons.append(f"trainable: {subject} module holds a parameter that needs a gradient.")
    return " ".join(reasons)


def nearest(pattern: str, candidates: Iterable[str], count: int = 3) -> list[str]:
    """The candidates most like what the pattern's author had in mind. Of numbered ones, only the first."""
    distinct: dict[str, str] = {}
    for candidate in filter(None, candidates):
        distinct.setdefault(re.sub(r"\d+", "0", candidate).lower(), candidate)
    unescaped = re.sub(r"\\d[+*]?|\[0-9\][+*]?|\d+", "0", pattern).replace("\\.", ".").lower()
    glob = "*" + re.sub(r"(?<![a-z0-9])\.[*+]", "*", unescaped).strip("^$") + "*"
    literal = re.sub(r"[^\w.]", "", unescaped).strip(".")

    def likeness(text: str) -> tuple[bool, float]:
        tail = text[-len(literal) - 1 :]
        ratios = (difflib.SequenceMatcher(None, literal, part).ratio() for part in (text, tail))
        # A pattern of many wildcards is slow to try, and no simple slip.
        return glob.count("*") < 8 and fnmatch.fnmatchcase(text, glob), sum(ratios)

    return [distinct[text] for text in sorted(distinct, key=likeness, reverse=True)[:count]]


def _only_containers(containers: list[Node]) -> str:
    members = [child for child in containers[0].children.values() if has_forward(child.module)]
    advice = f" For its members, try name: '{_pattern_for(members[0].name)}'." if members else ""
    return f"It fits only {_describe(containers)}, and a container with no forward never matches.{advice}"


def _why_no_name(pattern: str, nodes: list[Node]) -> str:
    by_name = {node.name: node for node in nodes}
    names = nearest(pattern, by_name)
    if not names:
        return f"name: '{pattern}' must match a whole path, and the model has no submodules."
    closest = ", ".join(f"{name} ({by_name[name].cls.__name__})" for name in names)
    wrapped = re.match(r"(module|_orig_mod|base_model)\\?\.", pattern)
    aside = ", less what DDP, torch.compile and PEFT add" if wrapped else ""
    fault = f"name: '{pattern}' must match a whole path{aside}; nearest: {closest}."
    return f"{fault}{_glob_remark(pattern, by_name)} Try '{_pattern_for(names[0])}'."


def _why_no_type(pattern: str, nodes: list[Node]) -> str:
    names = nearest(pattern.rpartition(".")[2] or pattern, (node.cls.__name__ for node in nodes))
    closest = ", ".join(
        f"{name} ({summarize_names((node.name for node in nodes if node.cls.__name__ == name), 1)})"
        for name in names
    )
    fault = f"type: '{pattern}' must match a class's whole name; nearest: {closest}."
    if remark := _glob_remark(pattern, {node.cls.__name__ for node in nodes}):
        return f"{fault}{remark} Try '{glob_to_regex(pattern)}'."
    return fault


def _glob_remark(pattern: str, texts: Iterable[str]) -> str:
    if not re.fullmatch(r"[\w.]*([*?][\w.]*){1,4}", pattern):
        return ""
    meant = glob_to_regex(f"*{pattern}")
    return " It looks like a glob, but is read as a regex." if any(fullmatch(meant, t) for t in texts) else ""


def _why_no_role(role: str, matcher: Matcher, nodes: list[Node]) -> str:
    blocks = matcher.roles.blocks
    if role == "head":
        fault = (
            "role: head needs a module that projects to the vocabulary or the classes, and none was found."
        )
        return f"{fault} If the model has one, match it by name."
    if not blocks:
        fault = f"role: {role} needs a repeated unit, and the model has none."
        return f"{fault} Match by name or type: it holds {_describe(nodes[1:] or nodes)}."
    present = ", ".join(other for other in ROLES if matcher.roles.players(other))
    inside = ", ".join(f"{key} ({child.cls.__name__})" for key, child in blocks[0].children.items())
    return (
        f"role: {role} is in none of the blocks, {_describe(blocks)}. Roles found: {present}. "
        f"Or match by name or type: the first block holds {inside or 'no module'}."
    )


def _describe(nodes: list[Node]) -> str:
    types = list(dict.fromkeys(node.cls.__name__ for node in nodes))
    listed = ", ".join(types[:4]) + (", ..." if len(types) > 4 else "")
    return f"{summarize_names(node.name for node in nodes)} ({listed})"


def _quoted(value: str | bool) -> str:
    return str(value).lower() if isinstance(value, bool) else f"'{value}'"


def _pattern_for(name: str) -> str:
    return r"\.".join(r"\d+" if part.isdigit() else re.escape(part) for part in name.split("."))
