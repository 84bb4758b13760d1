"""The commands, with their arguments and flags."""

import runpy
from unittest import mock

import click

from extproc.cli import main


def read():
    context = click.Context(main)
    facts = {name: _describe(main.get_command(context, name)) for name in main.list_commands(context)}
    facts["prefixroute"] = _describe(main)
    # The simulated engine follows measurements of real ones, so its defaults may change.
    for flag in facts["simulate"].values():
        if isinstance(flag, dict):
            flag.pop("default", None)
    return facts | {"python -m fleetsim.server": list(_describe(_command_of("fleetsim.server")))}


def _command_of(module):
    """Run a module as `python -m` does, but return its command in place of calling it."""
    with mock.patch.object(click.Command, "main", autospec=True) as called:
        runpy.run_module(module, run_name="__main__")
    return called.call_args.args[0]


def _describe(command):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    facts = {f"argument {number}": _parameter(each) for number, each in enumerate(arguments, 1)}
    for option in command.params:
        if isinstance(option, click.Option):
            facts |= dict.fromkeys([*option.opts, *option.secondary_opts], _parameter(option))
    facts["required"] = " ".join(name for name, each in facts.items() if each.pop("required", False))
    return facts


def _parameter(parameter):
    info = parameter.to_info_dict()
    kind = info["type"]
    facts = {"takes": "nothing" if info.get("is_flag") else kind["name"].removesuffix(" range")}
    if kind["name"].startswith(("integer", "float")):
        facts |= {"minimum": kind.get("min"), "maximum": kind.get("max")}
    if "choices" in kind:
        facts["choices"] = list(kind["choices"])
    if isinstance(info["default"], str | int | float):
        facts["default"] = info["default"]
    return facts | {key: True for key in ("multiple", "required") if info[key]}
