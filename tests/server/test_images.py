"""Images over HTTP, to a tiny model that sees."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from lookup_server.api import media, preprocessing
from lookup_server.api.media import MediaPolicy
from lookup_server.http.blobs import split_blobs
from lookup_server.http.body import RequestBody, parse
from tests.server.test_media import ANSWER, PDF, called, text
from tests.support.asking import user
from tests.support.hosting import hosting
from tests.support.pictures import CHAT, MESSAGES, RESPONSES, data_url, file_of, image_part, picture_host
from tests.support.servers import wait_until
from tests.support.vision import picture_bytes, reference_tokens, save_tiny_vision

ONE = picture_bytes(1, (64, 48))
TWO = picture_bytes(2, (64, 48))
each_api = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    save_tiny_vision(folder, "qwen3-vl")
    return folder


@pytest.fixture(scope="module")
def running(folder):
    with hosting(folder, max_images=3) as server:
        yield server


@pytest.fixture
def seeing(running, monkeypatch):
    """`pictures` has the files of the last prompt that the engine was given."""
    submit = running.engine.submit

    def recording(prompt, *arguments, **others):
        running.pictures = [image.picture.data for image in getattr(prompt, "images", ())]
        return submit(prompt, *arguments, **others)

    monkeypatch.setattr(running.engine, "submit", recording)
    return running


@pytest.fixture
def host(seeing, monkeypatch):
    """It is the only one on the list."""
    with picture_host() as host:
        host.routes["/one"] = lambda handler: handler.reply(200, ONE, Content_Type="text/html")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(seeing.service, "media", MediaPolicy([host.address]))
        yield host


def send(server, path, messages, **fields):
    body = {"input" if path == RESPONSES else "messages": messages, "max_tokens": 1, **fields}
    status, answer = server.request("POST", path, body)
    return status, json.loads(answer)


def shown(server, path, messages, **fields):
    status, answer = send(server, path, messages, **fields)
    assert status == 200, answer
    return server.pictures


def refusal(server, path, messages, **fields):
    status, answer = send(server, path, messages, **fields)
    assert status == 400, answer
    return answer["error"]["message"]


def conversation(part):
    return [*user([text("See"), part(ONE), text("this.")]), *ANSWER, *user([part(TWO), text("And this?")])]


@pytest.mark.parametrize("mode", ["off", "auto"])
def test_a_chat_with_two_images_gets_transformers_answer(seeing, folder, mode):
    prompt, tokens = reference_tokens(folder, conversation(lambda data: {"type": "image", "image": data}), 8)
    fields = {"max_tokens": 8, "temperature": 0, "return_token_ids": True, "speculation": {"mode": mode}}
    _, answer = send(seeing, CHAT, conversation(lambda data: image_part(CHAT, data)), ignore_eos=True, **fields)
    assert answer["prompt_token_ids"] == prompt
    assert answer["choices"][0]["token_ids"] == tokens


@each_api
def test_every_api_gives_the_engines_own_prompt_and_counts_it(seeing, path):
    expected = seeing.engine.render(conversation(lambda data: {"type": "image", "image": data}))
    messages = conversation(lambda data: image_part(path, data))
    _, answer = send(seeing, path, messages, cache_salt=path)
    assert seeing.engine.last_prompt == expected and seeing.pictures == [ONE, TWO]
    assert answer["usage"]["prompt_tokens" if path == CHAT else "input_tokens"] == len(expected)
    if path == CHAT:
        assert send(seeing, "/tokenize", messages)[1]["tokens"] == expected
    if path == MESSAGES:
        assert send(seeing, f"{path}/count_tokens", messages)[1]["input_tokens"] == len(expected)


@each_api
def test_an_image_in_a_tools_result_is_seen_in_its_place(seeing, path):
    result = [text("Before"), image_part(path, TWO), text("After")]
    assert shown(seeing, path, [*user([image_part(path, ONE)]), *called(path, result)]) == [ONE, TWO]
    between = seeing.prompt.partition("Before")[2].partition("After")[0]
    assert any(marker in between for marker in seeing.service.tokenizer.images.markers)


def test_a_computer_calls_screenshot_is_seen(seeing):
    screenshot = {"type": "computer_screenshot", "image_url": data_url(ONE)}
    output = {"type": "computer_call_output", "call_id": "1", "output": screenshot}
    assert shown(seeing, RESPONSES, [*user("Hi"), output]) == [ONE]


def test_other_media_are_still_refused_or_noted(seeing):
    assert "only text and images" in refusal(seeing, MESSAGES, user([PDF]))
    assert shown(seeing, MESSAGES, [*user([PDF]), *ANSWER, *user([image_part(MESSAGES, ONE)])]) == [ONE]
    assert "[File left out: this model can read only text and images.]" in seeing.prompt


@each_api
def test_base64_may_have_line_breaks_and_a_wrong_media_type(seeing, path):
    jpeg = file_of(Image.new("RGB", (40, 40), "red"), "JPEG")
    lines = base64.encodebytes(jpeg).decode().replace("\n", "\r\n")
    for data in (lines, base64.urlsafe_b64encode(jpeg).decode().rstrip("=")):
        assert shown(seeing, path, user([image_part(path, f"data:text/plain;charset=x;BASE64,{data}")])) == [jpeg]


@each_api
@pytest.mark.parametrize("bad", [b"", b"%PDF-1.7", ONE[:20], "data:image/png;base64,*é*"], ids=repr)
def test_a_bad_image_is_refused_by_its_parts_name(seeing, path, bad):
    field = "input" if path == RESPONSES else "messages"
    part = image_part(path, bad)
    assert f"{field}[0].content[1]" in refusal(seeing, path, user([image_part(path, ONE), part]))
    in_result = {CHAT: "[2].content[0]", RESPONSES: "[2].output[0]", MESSAGES: "[2].content[0].content[0]"}[path]
    assert field + in_result in refusal(seeing, path, [*user("Hi"), *called(path, [part])])


def test_a_file_id_is_refused(seeing):
    assert "knows no ids" in refusal(seeing, RESPONSES, user([{"type": "input_image", "file_id": "f"}]))
    by_id = {"type": "image", "source": {"type": "file", "file_id": "f"}}
    assert "knows no ids" in refusal(seeing, MESSAGES, user([by_id]))


@each_api
def test_too_many_images_are_refused_before_any_is_read(seeing, path):
    message = refusal(seeing, path, user([image_part(path, b"not an image")] * 4))
    assert "[0].content[3]" in message and "at most 3 images" in message


def test_truncation_drops_whole_turns_and_never_cuts_an_image(seeing):
    turns = [*user([image_part(RESPONSES, ONE)] * 3), *ANSWER, *user([image_part(RESPONSES, TWO)])]
    assert shown(seeing, RESPONSES, turns, truncation="auto") == [TWO]
    assert shown(seeing, RESPONSES, turns[2:], truncate_prompt_tokens=-1) == [TWO]
    assert "can't cut a prompt with images" in refusal(seeing, RESPONSES, turns[2:], truncate_prompt_tokens=5)


def test_text_that_spells_an_image_token_stays_text(seeing):
    images = seeing.service.tokenizer.images
    spelled = "".join(images.markers)
    counts = []
    for words in ("Plain", spelled):
        assert shown(seeing, CHAT, user([text(words), image_part(CHAT, ONE)])) == [ONE]
        counts.append(sum(token in images.token_ids for token in seeing.engine.last_prompt))
    assert counts[0] == counts[1] and spelled in seeing.prompt


def test_language_model_only_treats_images_as_a_text_model_does(folder):
    with hosting(folder, language_model_only=True) as blind:
        picture = user([image_part(CHAT, ONE)])
        assert "only text." in refusal(blind, CHAT, picture)
        assert send(blind, CHAT, [*picture, *ANSWER, *user("And?")])[0] == 200
        assert "[Image left out: this model can read only text.]" in blind.prompt


@each_api
def test_by_default_nothing_is_fetched_and_no_file_is_read(seeing, path, tmp_path):
    file = tmp_path / "one.png"
    file.write_bytes(ONE)
    for url in (str(file), file.as_uri()):
        assert "No local file is read" in refusal(seeing, path, user([image_part(path, url)]))
    for key in ("image", "path"):
        assert "No local file is read" in refusal(seeing, path, user([{"type": "image", key: str(file)}]))
    with picture_host() as host:
        assert "--allowed-media-domains" in refusal(seeing, path, user([image_part(path, f"http://{host.address}/")]))
        assert host.asked == []


@each_api
def test_a_listed_host_is_fetched(seeing, host, path):
    host.routes["/moved"] = lambda handler: handler.reply(302, Location="/one")
    assert shown(seeing, path, user([image_part(path, f"HTTP://{host.address}/moved")])) == [ONE]
    assert host.asked == ["/moved", "/one"]


def test_a_host_off_the_list_is_never_asked(seeing, host):
    with picture_host() as other:
        host.routes["/away"] = lambda handler: handler.reply(307, Location=f"http://{other.address}/one")
        host.routes["/twice"] = lambda handler: handler.reply(301, Location="/away")
        for start in (f"{host.address}/twice", other.address, f"{host.address}@{other.address}"):
            assert "not in --allowed-media-domains" in refusal(
                seeing, CHAT, user([image_part(CHAT, f"http://{start}")])
            )
        assert other.asked == [] and host.asked == ["/twice", "/away"]


def trickle(handler):
    while True:
        handler.wfile.write(b"H")
        threading.Event().wait(0.01)


@pytest.mark.parametrize(
    ("route", "reason"),
    [
        (lambda handler: handler.reply(404), "status 404"),
        (lambda handler: handler.reply(302, Location="/bad"), "more than 5 times"),
        (lambda handler: handler.reply(200, Content_Length=2**40), "over the limit of 1 MiB"),
        (lambda handler: handler.reply(200, bytes(2**20 + 1)), "over the limit of 1 MiB"),
        (lambda handler: handler.reply(200, ONE, Content_Length=len(ONE) + 1), "connection failed"),
        (trickle, "did not arrive within"),
    ],
    ids=["missing", "loop", "announced", "unannounced", "cut short", "slow"],
)
def test_a_fetch_has_limits(seeing, host, monkeypatch, route, reason):
    monkeypatch.setattr(media, "MAX_FETCHED_BYTES", 2**20)
    if route is trickle:
        monkeypatch.setattr(media, "FETCH_SECONDS", 0.2)
    host.routes["/bad"] = route
    message = refusal(seeing, CHAT, user([image_part(CHAT, f"http://{host.address}/bad")]))
    assert message.startswith("messages[0].content[0]") and reason in message


def test_requests_that_wait_for_a_host_hold_up_no_other(seeing, host, monkeypatch):
    monkeypatch.setattr(media, "FETCH_SECONDS", 120)
    released = threading.Event()
    host.routes["/held"] = lambda handler: released.wait(120) and handler.reply(200, ONE)
    waiting = user([image_part(CHAT, f"http://{host.address}/held")])
    with ThreadPoolExecutor(17) as clients:  # one more than there are workers for small bodies
        try:
            answers = [clients.submit(send, seeing, "/tokenize", waiting) for _ in range(17)]
            wait_until(lambda: len(host.asked) == 17)
            assert shown(seeing, CHAT, user([image_part(CHAT, TWO)])) == [TWO]
        finally:
            released.set()
        assert {answer.result()[0] for answer in answers} == {200}


def test_phone_photos_fit_in_a_body_that_text_may_not_fill(seeing, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (2000, 2000, 3), np.uint8)
    photo = image_part(CHAT, file_of(Image.fromarray(noise), compress_level=0))
    assert 3 * len(json.dumps(photo)) > preprocessing.MAX_BODY_BYTES
    held = []
    in_flight = seeing.models.in_flight
    images = seeing.service.tokenizer.images
    expand = images.expand
    monkeypatch.setattr(type(images), "expand", lambda _, *given: held.append(in_flight.held) or expand(*given))
    assert send(seeing, "/tokenize", user([photo, photo, photo, text("\N{CAMERA}")]))[0] == 200
    assert 1.7 < held[0] / (3 * len(json.dumps(photo))) < 1.8  # as base64, and as files
    status, answer = send(seeing, CHAT, user("a" * preprocessing.MAX_BODY_BYTES))
    assert status == 413 and "Apart from its images" in answer["error"]["message"]
    too_long = {"Content-Length": str(preprocessing.MAX_BYTES_WITH_IMAGES + 1)}
    assert seeing.request("POST", CHAT, b"", too_long)[0] == 413


class Anything(RequestBody):
    value: list


@pytest.mark.parametrize(
    ("value", "taken"),
    [
        ({"url": "QUJD" * 2**18}, 1),
        ({"data": ("QUJD" * 19 + "\r\n") * 2**14, "image_url": "abcdefg\x01" * 2**17}, 2),
        ({"text": "QUJD" * 2**18}, 0),
        ({"text": '"url": "' + "QUJD" * 2**18}, 0),
        ({"url": "QUJD" * 2**18 + '"'}, 0),
        ({"url": "QUJD" * 2**18 + "é"}, 0),
        ({"url": "\n" * 2**19}, 0),
        ({"url": "a", "numbers": [1] * 2**17, "data": "b"}, 0),
    ],
    ids=["plain", "escapes", "text", "quoted key", "quote", "wide", "only escapes", "numbers"],
)
def test_taking_long_strings_out_of_a_body_changes_nothing(value, taken):
    rest, blobs = split_blobs(bytearray(json.dumps({"value": [value, value]}).encode()))
    assert len(blobs) == 2 * taken
    assert parse(rest, Anything, blobs).value == [value, value]
