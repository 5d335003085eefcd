"""Images and files, which no served model can see."""

import json

import pytest

from tests.support.asking import CHAT, user

DATA = "QUJD" * 2000
URL = f"data:image/png;base64,{DATA}"
NOTE = "left out: this model can read only text.]"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": DATA}}
MEDIA = [
    (CHAT, {"type": "image_url", "image_url": {"url": URL}}),
    (CHAT, {"type": "input_audio", "input_audio": {"data": DATA, "format": "wav"}}),
    (CHAT, {"type": "file", "file": {"file_data": DATA, "filename": "a.pdf"}}),
    (CHAT, {"type": "video_url", "video_url": {"url": URL}}),
    (RESPONSES, {"type": "input_image", "image_url": URL}),
    (RESPONSES, {"type": "input_file", "file_data": DATA}),
    (RESPONSES, {"type": "input_video_reference", "video_id": "v", "execution": "client"}),
    (MESSAGES, PICTURE),
    (MESSAGES, PDF),
    (MESSAGES, {"type": "document", "source": {"type": "content", "content": [PICTURE]}}),
]
each_medium = pytest.mark.parametrize(("path", "medium"), MEDIA, ids=[f"{path}-{each['type']}" for path, each in MEDIA])
ANSWER = [{"role": "assistant", "content": "Well."}]


def text(words):
    return {"type": "text", "text": words}


def called(path, result):
    """A call and its result."""
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "1", "output": result}]
    if path == MESSAGES:
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        return [
            {"role": "assistant", "content": [call]},
            *user([{"type": "tool_result", "tool_use_id": "1", "content": result}]),
        ]
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": result}]


def send(server, path, messages):
    return server.request("POST", path, {"input" if path == RESPONSES else "messages": messages, "max_tokens": 1})


def notes_shown(server, path, messages):
    status, answer = send(server, path, messages)
    assert status == 200, answer
    assert "QUJD" not in server.prompt
    return server.prompt.count(NOTE)


@each_medium
def test_a_medium_that_no_person_has_just_sent_becomes_a_note(hosted, path, medium):
    shown = [text("Before"), medium, text("After")]
    conversations = [
        [*user("Hi"), *called(path, shown)],
        [*user("Hi"), *called(path, shown), *ANSWER, *user("And?")],
        [*user(shown), *ANSWER, *user("And?")],
        [*user(shown), *user("Never mind the picture.")],
        [*user(shown), *called(path, "Done")],
        [*user("Hi"), *called(path, "Attached"), *user(shown)],
        [*user("Hi"), *called(path, "Attached"), {"role": "system", "content": "Go on."}, *user("One:"), *user(shown)],
    ]
    for messages in conversations:
        assert notes_shown(hosted, path, messages) == 1
        assert "Before\n[" in hosted.prompt and f"{NOTE}\nAfter" in hosted.prompt


@each_medium
def test_a_medium_in_the_newest_user_message_is_refused(hosted, path, medium):
    for earlier in ([], [*user("Hi"), *called(path, "Done"), *ANSWER]):
        status, answer = send(hosted, path, [*earlier, *user([text("See:"), medium])])
        message = json.loads(answer)["error"]["message"]
        assert status == 400 and f"[{len(earlier)}].content[1]" in message and medium["type"] in message


def test_a_document_beside_a_tools_result_is_the_tools(hosted):
    call, result = called(MESSAGES, "Read a.pdf")
    assert notes_shown(hosted, MESSAGES, [*user("Hi"), call, *user([*result["content"], PDF])]) == 1


@pytest.mark.parametrize(
    ("path", "earlier"),
    [
        (CHAT, {"role": "assistant", "audio": {"id": "a"}}),
        (RESPONSES, {"type": "image_generation_call", "id": "i", "status": "completed", "result": DATA}),
        (
            RESPONSES,
            {
                "type": "computer_call_output",
                "call_id": "1",
                "output": {"type": "computer_screenshot", "image_url": URL},
            },
        ),
        (RESPONSES, {"type": "video_read_call_output", "call_id": "1", "output": {"frames": [{"image_url": URL}]}}),
        (
            MESSAGES,
            {"role": "assistant", "content": [{"type": "mcp_tool_result", "tool_use_id": "1", "content": [PICTURE]}]},
        ),
    ],
    ids=["audio", "generated image", "screenshot", "video frame", "mcp result"],
)
def test_a_medium_from_another_providers_own_tool_becomes_a_note(hosted, path, earlier):
    assert notes_shown(hosted, path, [*user("Hi"), earlier, *user("And?")]) == 1
