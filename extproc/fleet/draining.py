"""Which conversations a draining endpoint keeps, when it can stop, and which costs least to remove.

A drain with a time keeps each conversation until then, or until it has been idle for `IDLE_SECONDS`.
"""

from collections import Counter

from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from scorer import Request

IDLE_SECONDS = 600


def keeper_of(fleet: Fleet, conversation: int | None, tokens: Request | None, now: float) -> Endpoint | None:
    """The draining endpoint that may take this turn of a conversation."""
    turn = None if conversation is None else fleet.router.conversations.last_turn(conversation)
    if turn is None or not (endpoint := fleet.catalog.endpoint_of[turn.holder]).keeps_conversations:
        return None
    # A shorter prompt is a new conversation that opens with the same words.
    reading = tokens and tokens.as_read_by(turn.holder.slot)
    is_new = reading and reading.prompt_tokens < turn.prompt_tokens
    return None if is_new or now - turn.sent_at > IDLE_SECONDS else endpoint


def removal_rows(fleet: Fleet, now: float) -> dict[Endpoint, dict[str, object]]:
    """What `status` says of stopping each endpoint."""
    conversations, tokens = Counter[str](), Counter[str]()
    for turn in fleet.router.conversations.since(now - IDLE_SECONDS):
        conversations[turn.holder.endpoint] += 1
        tokens[turn.holder.endpoint] += turn.prompt_tokens
    rows, named = {}, set()
    for each in sorted(fleet.endpoints.values(), key=lambda each: (tokens[each.address], each.open_requests)):
        is_spare = any(peer is not each for peer, _ in fleet.prober.peers(each))
        until, kind = each.spec.drain, (each.model, each.spec.role)
        blockers = {
            "no other engine can take its requests": not is_spare,
            "it has open requests": each.open_requests or any(map(fleet.queue.held_for, each.holders)),
            f"it keeps conversations until {until}": each.keeps_conversations and conversations[each.address],
        }
        waits_for = [reason for reason, holds in blockers.items() if holds and until]
        # Prefillers have no conversations to compare.
        is_cheapest = is_spare and not until and kind not in named and each.spec.role != "prefill"
        named |= {kind} if is_cheapest else set()
        rows[each] = {
            "conversations": conversations[each.address],
            "conversation_tokens": tokens[each.address],
            "safe_to_stop": bool(until) and not waits_for,
            "drain_waits_for": waits_for,
            "cheapest_to_remove": is_cheapest,
        }
    return rows
