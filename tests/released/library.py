"""The names, members and signatures of the Python library."""

import dataclasses
import enum
import inspect
import pkgutil
from inspect import Parameter

import scorer
import scorer.prompts
from scorer.prompts import Model, ModelSettings

# The first release did not export these, although its exported classes take or return them.
UNEXPORTED = {
    "scorer.router": ["Candidates", "Decision", "Router"],
    "scorer.load": ["Charge", "EngineReport", "Loads"],
    "scorer.events": ["Attention", "Cleared", "Event", "GPU", "Removed", "Stored"],
    "scorer.bookings": ["Booking"],
    "scorer.match": ["Column", "Level", "Match", "Slots"],
    "scorer.index": ["Applied", "BlockIndex", "Witness"],
    "scorer.request": ["Prompt", "Reason", "Request", "TokenIds", "Unscorable"],
}
# The index makes holders, and their other members are its own business.
HOLDER_MEMBERS = ["block_size", "blocks", "endpoint", "model", "rank", "slot"]


def public_names():
    modules = [(module.__name__, module.__all__) for module in (scorer, scorer.prompts)]
    return [f"{module}:{name}" for module, names in [*modules, *UNEXPORTED.items()] for name in names]


def read():
    """Describe each public object once. Its other names point to the first."""
    facts, first_names = {}, {}
    for name in public_names():
        thing = pkgutil.resolve_name(name)
        first = first_names.setdefault(id(thing), name)
        facts[name] = describe(thing) if first == name else {"same_as": first}
    return facts


def describe(thing):
    if inspect.isfunction(thing):
        return {"signature": signature(thing)}
    if not (inspect.isclass(thing) and thing.__module__.startswith("scorer")):
        return {"value": thing} if isinstance(thing, str) else {}
    bases = [base.__name__ for base in thing.__mro__ if base in (str, Exception)]
    if issubclass(thing, enum.Enum):
        return {"bases": bases, "values": {name: each.value for name, each in thing.__members__.items()}}
    sample = _sample(thing)
    if thing is scorer.Holder:
        return {"members": [name for name in HOLDER_MEMBERS if hasattr(sample, name)]}
    names = {*dir(sample)} - {*dir(Exception)}
    if dataclasses.is_dataclass(thing):
        names |= {field.name for field in dataclasses.fields(thing)}
    names = sorted(name for name in names if not name.startswith("_"))
    methods = {name: getattr(thing, name) for name in names if inspect.isroutine(getattr(thing, name, None))}
    if inspect.isfunction(thing.__init__) and not getattr(thing, "_is_protocol", False):
        methods["__init__"] = thing.__init__
    return {
        "bases": bases,
        "members": [name for name in names if name not in methods],
        "methods": {name: signature(method) for name, method in methods.items()},
    }


def _sample(kind):
    """Return an instance of a class whose `__init__` sets its attributes, and any other class as it is."""
    makers = {
        "BlockIndex": kind,
        "Router": kind,
        "Loads": kind,
        "Candidates": lambda: kind([]),
        "Holder": lambda: scorer.BlockIndex().add_holder("engine:8000", "model"),
        "Model": lambda: Model.load(ModelSettings(name="model", tokenize="engine")),
        "Unscorable": lambda: kind(scorer.Reason.NO_BODY, "no body"),
    }
    return makers.get(kind.__name__, lambda: kind)()


def signature(function):
    """Write the parameters as Python does, with no annotations: `request, now=0, *, rank=1`."""
    parts = []
    for each in inspect.signature(function).parameters.values():
        if each.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD) or each.name == "self":
            continue
        if each.kind is Parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        parts.append(each.name if each.default is Parameter.empty else f"{each.name}={each.default!r}")
    return ", ".join(parts)


def broken_calls(old, new):
    """Describe the calls that work with the signature `old`, and fail or mean something else with `new`."""
    (old_order, old_defaults), (new_order, new_defaults) = _parse(old), _parse(new)
    found = []
    for name, default in old_defaults.items():
        if name not in new_defaults:
            found.append(f"{name} is gone")
        elif default is not None and new_defaults[name] != default:
            found.append(f"the default of {name} changed from {default} to {new_defaults[name]}")
    for position, name in enumerate(old_order):
        today = new_order[position] if position < len(new_order) else None
        # A renamed argument keeps its position, while its old name stays as a keyword.
        is_renamed = today and today not in old_defaults and name not in new_order
        if today != name and not is_renamed:
            found.append(f"{name} is no longer argument {position + 1}")
    required = [name for name, default in new_defaults.items() if default is None]
    return found + [f"{name} is new and has no default" for name in required if name not in old_defaults]


def _parse(text):
    parts = [part.partition("=") for part in text.split(", ") if part]
    names = [name for name, _, _ in parts]
    positional = names[: names.index("*")] if "*" in names else names
    return positional, {name: default or None for name, _, default in parts if name != "*"}
