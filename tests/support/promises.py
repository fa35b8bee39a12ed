"""The public surface as plain data, for comparing a release's snapshot with today's."""

import inspect

import weightlift
from weightlift.__main__ import build_parser

_FROM_THE_DISK = ("checkpoint", "encoder", "loras.lora_")


def _input(name, spec, required):
    kind, options = spec[0], spec[1]
    described = {"name": name, "type": kind, "required": required} | {
        k: options[k] for k in ("default", "min", "max") if k in options
    }
    if kind == "COMFY_DYNAMICCOMBO_V3":
        rows = next(option for option in options["options"] if option["key"] == "2")["inputs"]
        return described | {
            "options": [option["key"] for option in options["options"]],
            "rows": _inputs(rows, f"{name}."),
        }
    listed = "options" in options and not name.startswith(_FROM_THE_DISK) and name != "type"
    return described | ({"options": options["options"]} if listed else {})


def _inputs(groups, prefix=""):
    return [
        _input(prefix + name, spec, group == "required")
        for group in ("required", "optional")
        for name, spec in groups.get(group, {}).items()
    ]


def nodes(server):
    found = {name: node for name, node in server.call("/object_info").items() if name.startswith("Weightlift")}
    return {name: {"inputs": _inputs(node["input"]), "outputs": node["output"]} for name, node in found.items()}


def _parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name, "required": p.default is p.empty}
        | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in inspect.signature(function).parameters.values()
    ]


_MEMBERS = {
    "Checkpoint": ["spec", "select", "read_all", "config", "files", "metadata", "notes", "nbytes", "label"],
    "Recipe": ["stream"],
    "Calibration": ["save", "load", "nbytes"],
    "Offload": ["report", "refresh", "remove"],
}


def library():
    surface = {
        name: _parameters(getattr(weightlift, name))
        for name in weightlift.__all__
        if name not in ("WeightliftError", "Offload", "Calibration")
    }
    for owner, names in _MEMBERS.items():
        members = {name: getattr(getattr(weightlift, owner), name) for name in names}
        surface |= {
            f"{owner}.{name}": _parameters(member) if callable(member) else [] for name, member in members.items()
        }
    return surface


def command():
    commands = build_parser()._subparsers._group_actions[0].choices
    return {
        name: [
            {"name": a.option_strings or a.dest, "required": a.required, "options": list(a.choices or ())}
            for a in parser._actions
        ]
        for name, parser in commands.items()
    }


def assert_extends(today, released, where):
    """What was released is still there, in its order; what is new comes after it, and is optional."""
    assert len(today) >= len(released), where
    assert not any(item["required"] for item in today[len(released) :]), where
    for now, then in zip(today, released, strict=False):
        assert set(now.get("options", ())) >= set(then.get("options", ())), (where, then["name"])
        assert_extends(now.get("rows", []), then.get("rows", []), where)
        kept = {key: value for key, value in then.items() if key not in ("options", "rows", "required")}
        if then["name"] == "format" and now.get("default") == "auto":
            del kept["default"]  # only a new node's; test_promises.py holds what API JSON without it gets
        assert then["required"] or not now["required"], (where, then["name"])
        assert now.items() >= kept.items(), (where, then["name"])
