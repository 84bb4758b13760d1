"""Chats about images through real Envoy, to fake engines that have a window group in smaller blocks."""

from concurrent.futures import ThreadPoolExecutor

from tests.e2e.clients import chat, predicted, send, text
from tests.stack import Stack
from tests.waiting import eventually


def about(url, question):
    return chat([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}])


def test_a_chat_follows_its_image_and_another_image_under_the_same_words_earns_nothing():
    with Stack() as stack:
        # The delay keeps the first requests open together, so that only their session ids tell them apart.
        fakes = stack.start_fakes(2, window=64, window_block_size=4, event_delay_s=0.5)
        router = stack.start_router(fakes)
        envoy = stack.start_envoy(router)
        question = text(100)
        bodies = [about(f"https://pictures.invalid/{number}.png", question) for number in range(4)]
        with ThreadPoolExecutor() as pool:
            assert [each.status for each in pool.map(lambda body: send(envoy, body), bodies)] == [200] * 4

        for body in bodies:
            best = eventually(lambda body=body: max(predicted(router, fake, body) for fake in fakes))
            usage = send(envoy, body).json["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == best > 100
            assert router.explain(body)["prompt_tokens"] == usage["prompt_tokens"]
        other = about("https://pictures.invalid/other.png", question)
        assert [predicted(router, fake, other) for fake in fakes] == [0, 0]
