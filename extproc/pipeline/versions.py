"""Chooses a request's version: the model that its name is rewritten to, and then that model's tokenizer.

A conversation that is under way keeps what it had. A new one is drawn by weight, with a hash of its leading
messages. So another replica draws the same, and a change of weights alters as few draws as it can.

The choice comes before tokenizing. A request is then tokenized once, and a small canary is not asked to
tokenize the requests of the whole pool.
"""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from extproc.config.schema import ANY_NAME
from extproc.engines.body import is_object
from extproc.fleet.draining import keeper_of
from extproc.fleet.eligibility import Eligible, Need
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.pipeline.request import Choice, Refused, Request
from scorer import Holder
from scorer.conversations import Turn
from scorer.prompts.apis.body import has_too_many_keys


class _Kept(NamedTuple):
    """What a conversation's last turn got. It is in the table of conversations, under `Choice.key`."""

    target: str | None
    label: str | None
    holder: Holder
    resets: int


def choose(fleet: Fleet, request: Request, need: Need, first_answer: int | None) -> Choice:
    """`first_answer` is None for a first turn, which follows the weights even if it has been sent before."""
    catalog, name, conversation, now = fleet.catalog, request.name, request.conversation, time.monotonic()
    seed = random.getrandbits(64) if conversation is None else conversation
    key, last = None if conversation is None else hash((seed, first_answer or 0)), None
    if key is not None and first_answer is not None:
        # A second turn finds what the first got. One that began before there was a choice has only a `Turn`.
        last = next(
            filter(None, map(fleet.router.conversations.by_name.get, (key, hash((seed, 0)), seed))), None
        )
        need = need._replace(stays_on=keeper_of(fleet, conversation, None, now))
    kept_targets, kept_labels = _kept(fleet, name, last) if isinstance(last, _Kept | Turn) else ([], [])

    def eligible(target: str | None, label: str | None = None) -> Eligible:
        return fleet.eligibility.of(need._replace(name=target, version=label, context_tokens=0), now)

    target, reason = name, None
    if weights := catalog.targets_of(name):
        target, reason = _draw(weights, seed, kept_targets, eligible)
    versions = catalog.versions_of(target)
    version = next(iter(versions.values()), None)
    if len(versions) > 1:
        shares = {label: catalog.weights[label] for label in versions}
        # Nobody has set these shares, so a new conversation need not wait for a saturated version.
        with_room = {
            label: share
            for label, share in (shares.items() if first_answer is None else ())
            if share and fleet.queue.saturation(eligible(target, label).candidates.holders, now) < 1
        }
        label, why = _draw(with_room or shares, seed, kept_labels, partial(eligible, target))
        version, reason = versions[label], reason or why
    rule = ANY_NAME if weights and name not in catalog.rewrites else name
    return Choice(name, target, version, rule or "", reason or "weight", key)


def applied(request: Request, choice: Choice) -> Request:
    """The request for the choice's target. It has a refusal if its body cannot be edited."""
    edits, refusal = {name: value for name, value in request.edits.items() if name != "model"}, None
    if choice.target != choice.name:
        edits["model"] = choice.target
        if is_object(request.raw) and has_too_many_keys(request.raw):
            refusal = Refused(400, "unreadable_body", "The request body has too many keys.")
    return request._replace(
        name=choice.target, choice=choice, edits=edits, refusal=request.refusal or refusal
    )


def remember(fleet: Fleet, choice: Choice, endpoint: Endpoint, holder: Holder) -> None:
    if choice.key is not None:
        label = endpoint.version.label if endpoint.version else None
        fleet.router.conversations.by_name[choice.key] = _Kept(choice.target, label, holder, holder.resets)


def _kept(fleet: Fleet, name: str | None, last: _Kept | Turn) -> tuple[list[str | None], list[str | None]]:
    """The targets and the versions that would continue the conversation, surest first."""
    endpoint = fleet.catalog.endpoint_of.get(last.holder)
    if isinstance(last, _Kept):
        targets, labels = [last.target], [last.label]
    else:
        served = (endpoint.names if endpoint else None) or ()
        targets, labels = [name, *(each.id for each in served if not each.parent)], [last.holder.model]
    if endpoint and endpoint.version:
        # An engine that has not restarted is the same version still, though a new config may label it anew.
        labels.insert(0 if last.holder.resets == last.resets else 1, endpoint.version.label)
    return targets, labels


def _draw(
    weights: Mapping[str, float], seed: int, kept: Sequence[str | None], eligible: Callable[[str], Eligible]
) -> tuple[str, str]:
    """Weighted rendezvous hashing, with what is `kept` ahead of it. Returns the choice and its reason."""

    def ticket(each: str) -> float:
        return -math.log((xxh3_64_intdigest(each.encode(), seed) + 1) / (1 << 64)) / weights[each]

    def fitness(each: str) -> tuple[bool, bool]:
        return (its := eligible(each)).is_listed, its.is_fit

    staying = [each for each in kept if each is not None and each in weights][:1]
    order = staying + sorted((each for each in weights if weights[each]), key=ticket) or list(weights)
    if (best := max(order, key=fitness)) != order[0] or (kept and not staying):
        return best, "moved"
    return best, "conversation" if staying else "weight"
