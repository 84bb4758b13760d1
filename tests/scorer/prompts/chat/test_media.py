"""What a prompt tells the index about its images, sounds and videos."""

import pytest

from tests.scorer.prompts.small_models import CHATML, body, ids, load, user, write_tokenizer

# As SmolVLM's does, it writes a space only before text.
MARKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for p in m.content %}{{ {'image': '<start_of_turn>', 'audio': '[INST]'}.get(p.type, p.text) }}"
    "{% endfor %}<|im_end|>{% endfor %}"
)
SOUND = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}


def image(url="https://example.org/a.png", **more):
    return {"type": "image_url", "image_url": {"url": url}, **more}


def words(text):
    return {"type": "text", "text": text}


def prompt_of(model, *parts, api="chat/completions", **fields):
    key = "input" if api == "responses" else "messages"
    return model.read(body(api, **{key: [user(list(parts))]}, **fields)).prompts[0]


def texts(model, prompt):
    return [model.decode(run) for run in (prompt.tokens, *(item.following for item in prompt.media))]


@pytest.fixture(scope="module")
def marking(folder):
    return load(folder, chat_template=MARKING)


def test_the_text_around_each_marker_is_known(marking):
    prompt = prompt_of(marking, image(), words("and "), SOUND, image("b"), words("end"))
    assert texts(marking, prompt) == ["<|im_start|>user:", "and ", "", "end<|im_end|>"]
    assert len({item.fingerprint for item in prompt.media}) == 3
    assert prompt.unknown_tokens > sum(len(item.following) for item in prompt.media)


def test_a_string_template_gets_the_items_first_and_grouped_by_modality(folder, marking):
    model, parts = load(folder, chat_template=CHATML), (image(), words("look"), SOUND, image("b"))
    prompt = prompt_of(model, *parts)
    assert texts(model, prompt) == [
        "<|im_start|>user\n",
        "\n",
        "\n",
        "\nlook<|im_end|>\n<|im_start|>assistant\n",
    ]
    first, sound, second = (item.fingerprint for item in prompt_of(marking, *parts).media)
    assert [item.fingerprint for item in prompt.media] == [first, second, sound]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "llama-legacy", "gemma"])
def test_the_runs_and_the_marker_make_up_the_whole_prompts_ids(tmp_path, kind):
    model = load(write_tokenizer(tmp_path, kind), chat_template=MARKING)
    prompt = prompt_of(model, words("the tide "), image(), words("the harbour"), add_special_tokens=True)
    whole = "<|im_start|>user: the tide <start_of_turn>the harbour<|im_end|>"
    marker = ids(model, "completions", prompt="<start_of_turn>", add_special_tokens=False)
    assert [*prompt.tokens, *marker, *prompt.media[0].following] == ids(model, "completions", prompt=whole)


def test_a_fingerprint_follows_the_item_and_not_the_api(marking):
    def fingerprint(part, **fields):
        return prompt_of(marking, part, **fields).media[0].fingerprint

    url = "data:image/png;base64,AAAA"
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    same = fingerprint(image(url))
    assert fingerprint({"type": "input_image", "image_url": url}, api="responses") == same
    assert fingerprint({"type": "image", "source": source}, api="messages") == same
    assert fingerprint(image("a", uuid="u")) == fingerprint(image("b", uuid="u"))
    others = [
        fingerprint(image(url + "B")),
        fingerprint(image("a", uuid=url)),
        fingerprint(image(url), mm_processor_kwargs={"size": 1}),
        fingerprint(image(url), media_io_kwargs={"image": {"a": 1}}),
    ]
    assert len({same, *others}) == 5


@pytest.mark.parametrize(
    ("parts", "fields"),
    [
        ([image()] * 65, {}),
        ([image(), {"type": "prompt_embeds", "data": "AAAA"}], {}),
        ([image(), words("<start_of_turn>")], {}),
        ([image(), words("tide " * 1000)], {"truncate_prompt_tokens": 600, "truncation_side": "right"}),
    ],
    ids=["many", "embeddings", "typed marker", "truncated"],
)
def test_the_known_ids_end_at_the_first_item_where_the_rest_is_uncertain(marking, parts, fields):
    prompt = prompt_of(marking, words("the tide is"), *parts, **fields)
    assert prompt.media == ()
    assert marking.decode(prompt.tokens).startswith("<|im_start|>user: the tide")
    assert "<|im_start|>user: the tide is".startswith(marking.decode(prompt.tokens))
    assert prompt.unknown_tokens >= 500


def test_text_past_the_limit_ends_the_known_ids(folder):
    model = load(folder, chat_template=MARKING, max_prompt_chars=1024)
    prompt = prompt_of(model, image(), words("tide " * 1000))
    assert (texts(model, prompt), prompt.unknown_tokens > 1500) == (["<|im_start|>user:"], True)


@pytest.mark.parametrize(("given", "kept"), [("s1", "s1"), ("", None), (7, None)])
def test_the_session_id_is_kept_if_it_is_text(marking, given, kept):
    assert marking.read(body(messages=[user("hi")], session_id=given)).session_id == kept
    assert marking.read(body("responses", input="hi", session_id=given)).session_id == kept
