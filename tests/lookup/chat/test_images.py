"""Images in a conversation, under templates that have a place for them everywhere, somewhere or nowhere."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image

from lookup import RequestError
from lookup.chat.conversation import Chat, ChatFormat
from lookup.multimodal.pictures import decode
from lookup.text.image_parts import take_images
from lookup.text.image_template import ImageTemplate
from lookup.text.tokenizer import Tokenizer
from tests.support.asking import user
from tests.support.pictures import data_url, file_of
from tests.support.published import published
from tests.support.vision import picture_bytes, save_tiny_vision

ONE = picture_bytes(1, (64, 48))
TWO = picture_bytes(2, (48, 96))
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
# Only a user's message may have parts. Any other's would be printed as Python prints a list.
USERS_ONLY = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.role == 'user' and message.content is not string %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '" + MARKER + "' }}{% endfor %}"
    "{% else %}{{ message.content }}{% endif %};{% endfor %}"
)
TEXT_ONLY = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    save_tiny_vision(folder, "qwen3-vl")
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer("tiny", folder, 4096, USERS_ONLY)


def image(value):
    return {"type": "image", "image": value}


def around(part):
    return [{"type": "text", "text": "Before"}, part, {"type": "text", "text": "After"}]


def calls(*ids):
    made = [{"id": each, "type": "function", "function": {"name": "look", "arguments": {}}} for each in ids]
    return {"role": "assistant", "content": "", "tool_calls": made}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def files(prompt):
    return [each.picture.data for each in prompt.images]


def test_a_part_may_hold_bytes_a_path_a_data_url_or_a_pil_image(tokenizer, tmp_path):
    path = tmp_path / "one.png"
    path.write_bytes(ONE)
    parts = [
        *(image(value) for value in (ONE, path, str(path), data_url(ONE), Image.open(io.BytesIO(ONE)))),
        {"type": "image", "path": str(path)},
        {"type": "image_url", "image_url": {"url": data_url(ONE)}},
    ]
    first, *others = [tokenizer.render(user(around(part)), {}) for part in parts]
    for prompt in others:
        assert prompt == first
        assert np.array_equal(decode(prompt.images[0].picture), decode(first.images[0].picture))


def test_a_pil_image_keeps_its_rotation_in_any_mode(tokenizer):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = Image.open(io.BytesIO(file_of(Image.new("CMYK", (64, 32)), "JPEG", exif=exif)))
    picture = tokenizer.render(user([image(photo)]), {}).images[0].picture
    assert (picture.width, picture.height) == (32, 64)


@pytest.mark.parametrize(
    ("value", "reason"), [(None, "must hold"), ("no/such.png", "No such file"), ("data:image/png,abc", "must start")]
)
def test_a_part_without_an_image_is_named(tokenizer, value, reason):
    with pytest.raises(RequestError, match=reason) as raised:
        tokenizer.render(user(around(image(value))), {})
    assert raised.value.param == "messages[0].content[1]"


@pytest.mark.parametrize("role", ["system", "assistant", "tool"])
def test_an_image_keeps_its_place_where_the_template_has_none(tokenizer, role):
    messages = [*user([image(ONE)]), calls("a"), {**result("a", around(image(TWO))), "role": role}, *user("And?")]
    for prompt in (tokenizer.render(messages, {}), ChatFormat(tokenizer).render(Chat(messages=messages))):
        assert files(prompt) == [ONE, TWO]
        places = prompt.images[1].places
        assert tokenizer.decode(prompt[: places[0]]).endswith("Before<|vision_start|>")
        assert tokenizer.decode(prompt[places[-1] + 1 :]).startswith("<|vision_end|>After")


def test_images_move_with_results_that_come_out_of_order(tokenizer):
    messages = [*user("Hi"), calls("a", "b"), result("b", [image(TWO)]), result("a", [image(ONE)])]
    assert files(ChatFormat(tokenizer).render(Chat(messages=messages))) == [ONE, TWO]


@pytest.mark.parametrize(
    ("name", "marker"),
    [
        *((name, "<|image_pad|>") for name in ("qwen3_vl", "qwen3_5_think")),
        *((name, "<image>") for name in ("idefics3", "smolvlm", "llava_next")),
        ("gemma3", "<start_of_image>"),
        ("gemma4", "<|image|>"),
        ("mistral_medium_3_5", "[IMG]"),
    ],
)
def test_a_published_template_shows_each_image_of_a_chat_with_tools(name, marker, monkeypatch):
    model = published(name)
    written = []

    def write(messages, variables, escaper, must_fit, images):
        placed, _ = ImageTemplate(model.tokenizer.try_template, [marker]).place(messages, images)
        written.append(model.tokenizer.try_template(placed, **variables))

    monkeypatch.setattr(model.tokenizer, "render_marked", write)
    system = {"role": "system", "content": around(image(ONE))}
    model.format.render(Chat(messages=[system, *user(around(image(ONE))), calls("a"), result("a", around(image(TWO)))]))
    assert [written[0].count(each) for each in ("Before", marker, "After")] == [3, 3, 3]


def test_an_image_is_never_dropped_without_an_error(folder, tiny):
    messages = user(around(image(ONE)))
    for blind in (Tokenizer("tiny", tiny(), 512), Tokenizer("tiny", folder, 512, language_model_only=True)):
        with pytest.raises(RequestError, match="reads only text"):
            blind.render(messages, {})
    with pytest.raises(RequestError, match="no place for an image"):
        Tokenizer("tiny", folder, 512, TEXT_ONLY).render(messages, {})


def test_a_conversation_without_images_is_left_as_it_is():
    messages = [*user("Hi"), *user([{"type": "text", "text": "There"}])]
    assert take_images(messages) == (messages, [])


def test_another_process_can_make_the_same_tokenizer_and_take_its_prompt(folder):
    ours = Tokenizer("tiny", folder, 4096, max_images=1)
    theirs = Tokenizer(**pickle.loads(pickle.dumps(ours.constructor_arguments)))
    prompt = ours.render(user([image(ONE)]), {})
    sent = pickle.loads(pickle.dumps(theirs.render(user([image(ONE)]), {})))
    assert sent == prompt and files(sent) == [ONE] and np.array_equal(sent.rope_positions, prompt.rope_positions)
    with pytest.raises(RequestError, match="at most 1 image"):
        theirs.render(user([image(ONE), image(TWO)]), {})


@pytest.mark.parametrize("texts", [("<|image", "_pad|>"), ("<|im", "age_p", "ad|>")])
def test_text_parts_that_together_spell_an_image_token_stay_text(tokenizer, texts):
    parts = [{"type": "text", "text": text} for text in texts]
    ids = tokenizer.render(user(parts), {})
    assert tokenizer.marker_id("<|image_pad|>") not in ids
    assert tokenizer.decode(ids) == "user: <|image_pad|>;"
