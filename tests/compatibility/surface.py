"""Describes the public surface of the installed package: every signature and flag.

python tests/compatibility/surface.py > tests/compatibility/released.json
"""

import importlib
import inspect
import json

MODULES = (
    "beam_envlog",
    "beam_envlog.reader",
    "beam_envlog.transforms",
    "beam_envlog.operations",
    "beam_envlog.pipelines",
)


def parameters(function):
    return [
        [item.name, item.kind.name, None if item.default is item.empty else repr(item.default)]
        for item in inspect.signature(function).parameters.values()
    ]


def members(name, item):
    if not inspect.isclass(item):
        yield name, parameters(item) if callable(item) else None
        return
    has_own_call = inspect.isfunction(item.__init__) and item.__init__.__module__.startswith("beam_envlog")
    yield name, parameters(item) if has_own_call and item.__name__ != "Episodes" else None  # open_episodes makes those
    for member, value in inspect.getmembers(item):
        function = value.fget if isinstance(value, property) else value
        is_ours = (getattr(function, "__module__", None) or "").startswith("beam_envlog")
        if is_ours and not member.startswith("_") and member != "expand":
            yield f"{name}.{member}", None if isinstance(value, property) else parameters(value)


def flag(option):
    choices = getattr(option.type, "choices", None)
    return {"takes_value": not option.is_flag, "repeats": option.multiple, "choices": choices and list(choices)}


def surface():
    from beam_envlog.pipelines import cli

    names = {
        full_name: described
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
        for full_name, described in members(f"{module.__name__}.{name}", getattr(module, name))
    }
    flags = {
        f"{name} {spelling}": flag(option)
        for name, command in cli._cli.commands.items()
        for option in command.params
        for spelling in option.opts
        if spelling.startswith("-")
    }
    return {"names": names | {"beam_envlog.pipelines.cli.main": parameters(cli.main)}, "flags": flags}


if __name__ == "__main__":
    groups = (
        f'"{group}": {{\n' + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n}"
        for group, entries in surface().items()
    )
    print("{" + ",\n".join(groups) + "}")
