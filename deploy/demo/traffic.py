"""Sends multi-turn chats to the URL given, a few a second and for ever, so that the dashboard has data."""

import json
import random
import sys
import time

from fleetsim.stack import MODEL, fetch
from fleetsim.tiny_model import words

# Together they fit the three fake servers, but not one of them.
CHATS = 16
DOCUMENT_TOKENS = 2000
TURNS = 8


def main(url: str) -> None:
    rng = random.Random()
    chats: list[list[dict[str, str]]] = [[] for _ in range(CHATS)]
    while True:
        chat = rng.choice(chats)
        if not 0 < len(chat) < 2 * TURNS:
            chat[:] = [{"role": "system", "content": words(rng, DOCUMENT_TOKENS)}]
        question = {"role": "user", "content": words(rng, 40)}
        try:
            reply = fetch(f"{url}/v1/chat/completions", {"model": MODEL, "messages": [*chat, question]})
        except OSError as error:
            print(f"a request failed: {error}", file=sys.stderr)
            time.sleep(1)
            continue
        answer = json.loads(reply)["choices"][0]["message"]["content"]
        chat += [question, {"role": "assistant", "content": answer}]
        time.sleep(0.2)


if __name__ == "__main__":
    main(sys.argv[1])
