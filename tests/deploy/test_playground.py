"""The playground in headless Chromium. Replies that a model can't be made to give are scripted."""

import base64
import json
import re

import pytest
from playwright.sync_api import expect

from lookup.spec_decode.draft import Source
from lookup_server.http.listen import listen, starting
from tests.support.browser import chromium
from tests.support.hosting import hosting
from tests.support.servers import serving
from tests.support.vision import picture_bytes, save_tiny_vision

KEY = "key-for-the-test"
CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror='window.ran = true'><script>window.ran = true</script>\n<b>&amp;"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def server(browser, tiny):
    with serving(
        tiny(), "--served-model-name", "tiny", "--alias", "small", "--threads", 1, "--api-key", KEY
    ) as started:
        yield started


@pytest.fixture
def page(browser, server):
    """With the key and a prompt filled in. Fails the test on a script error, a policy breach or a foreign request."""
    problems = []
    with browser.new_page() as page:
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(f"{server.url}/") or problems.append(request.url))
        page.goto(server.url)
        page.get_by_label("API key").fill(f" {KEY} ")
        page.locator("#prompt").fill("abc " * 30)
        page.get_by_label("Max tokens").fill("20")
        page.get_by_label("Speculation").select_option("classic")
        yield page
    assert problems == []


def press(page, button):
    page.get_by_role("button", name=button).click()
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def script(page, *events):
    body = "".join(f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n" for event in events)
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=body))


def list_models(page, *cards):
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))
    page.get_by_label("API key").dispatch_event("change")


def chunk(tokens, model="tiny"):
    choice = {"token_sources": [{"text": text, "source": source} for text, source in tokens]}
    return {"model": model, "choices": [choice], "usage": {"completion_tokens": len(tokens)}}


def test_compare_shows_the_servers_answer_sources_and_figures(page, server):
    expected = server.client.with_options(api_key=KEY).chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "abc " * 30}],
        temperature=0,
        max_tokens=20,
        extra_body={"speculation": {"mode": "classic"}},
    )
    figures = expected.metrics["speculative_decoding"]
    hits = server.metric("prefix_cache_hits_total")
    press(page, "Compare")

    on, off = page.locator(".run").all()
    for card in (on, off):
        assert card.locator(".answer").text_content() == expected.choices[0].message.content
        assert card.locator(".state").text_content() == "20 tokens, cut at the limit"
        assert re.fullmatch(r"\d+ ms", card.locator(".first-token").text_content())
        assert float(card.locator(".speed").text_content()) > 0
    assert on.locator("[data-source=context]").count() == figures["num_accepted_draft_tokens"] > 0
    assert float(on.locator(".per-step").text_content()) == pytest.approx(19 / figures["num_decode_steps"], abs=0.01)
    assert off.locator("[data-source]").count() == 0
    assert off.locator(".per-step").text_content() == "1.00"
    assert page.locator(".verdict").text_content().startswith("The same answer, at ")
    assert server.metric("prefix_cache_hits_total") == hits  # Neither run had a head start.


def test_both_runs_sample_alike(page):
    page.get_by_label("Speculation").select_option("auto")
    page.get_by_label("Temperature").fill("1.5")
    press(page, "Compare")
    assert page.locator(".verdict").text_content().startswith("The same answer")


@pytest.mark.parametrize(
    ("example", "words"), [("Code edit", "def total"), ("Summary", "Summarize"), ("Extraction", "as JSON")]
)
def test_an_example_runs(page, example, words):
    press(page, example)
    with page.expect_request(CHAT) as sent:
        press(page, "Run")
    assert words in sent.value.post_data_json["messages"][0]["content"]
    assert re.match(r"\d+ token", page.locator(".state").text_content())


def test_a_prediction_is_sent_only_where_it_is_used_and_the_closed_section_says_so(page):
    page.get_by_text("Prediction:").click()
    page.get_by_role("textbox", name="Prediction").fill("abc abc")
    page.get_by_text("Prediction:").click()
    expect(page.get_by_text("not sent: this mode doesn't use it")).to_be_visible()
    page.get_by_label("Speculation").select_option("auto")
    expect(page.get_by_text("will be sent")).to_be_visible()
    with page.expect_request(CHAT) as sent:
        press(page, "Run")
    assert sent.value.post_data_json["prediction"] == {"type": "content", "content": "abc abc"}
    assert sent.value.response().ok


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("#key", "", "This server needs an API key."),
        ("#key", "wrong", "The server refused this API key."),
        ("#key", "ключ", "not printable ASCII"),
        ("#prompt", " \n", "Type a prompt"),
        ("#prompt", "x" * 600, "512"),
    ],
    ids=["no key", "wrong key", "foreign key", "blank prompt", "long prompt"],
)
def test_bad_input_gets_its_reason_and_is_kept(page, field, value, message):
    page.locator(field).fill(value)
    press(page, "Run")
    assert message in page.get_by_role("alert").text_content()
    assert page.locator(field).input_value() == value


def test_text_from_the_server_is_never_html(page):
    list_models(page, {"id": MARKUP})
    expect(page.locator("#model")).to_have_text(MARKUP)
    page.locator("#prompt").fill(MARKUP)
    script(page, chunk([(MARKUP, "context"), (MARKUP, None)], model=MARKUP), {"error": {"message": MARKUP}})
    press(page, "Run")
    assert page.locator(".answer").text_content() == MARKUP * 2
    assert page.get_by_role("alert").text_content() == MARKUP
    assert page.locator("img, b, main script").count() == 0
    assert page.evaluate("window.ran") is None


def test_every_source_has_a_colour_of_its_own_and_a_legend(page):
    sources = [source.label for source in Source]
    script(page, chunk([("x", source) for source in [*sources, None]]), "[DONE]")
    press(page, "Run")
    colours = "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
    tokens = page.locator(".answer span").evaluate_all(colours)
    assert len(set(tokens)) == len(sources) + 1
    assert page.locator("#legend span").all_text_contents() == sources
    assert page.locator("#legend span").evaluate_all(colours) == tokens[:-1]


def test_a_server_with_a_drafter_gets_its_name_its_modes_and_its_time(page):
    assert page.locator("#mode option").all_text_contents() == ["auto", "classic"]
    card = {"id": "tiny", "drafter": {"name": "small", "kind": "draft model"}}
    list_models(page, card)
    expect(page.locator("#drafter")).to_have_text("drafter: small (draft model)")
    assert page.locator("#mode option").all_text_contents() == ["auto", "lookup", "drafter", "classic"]

    figures = {"num_decode_steps": 1, "drafter_seconds_per_step": 0.0042}
    last = {"choices": [], "usage": {"completion_tokens": 2}, "metrics": {"speculative_decoding": figures}}
    script(page, chunk([("a", None), ("b", "drafter")]), last, "[DONE]")
    page.get_by_label("Speculation").select_option("drafter")
    with page.expect_request(CHAT) as sent:
        press(page, "Run")
    assert sent.value.post_data_json["speculation"] == {"mode": "drafter"}
    assert page.locator(".drafter-time").text_content() == "4.2 ms"


def test_a_broken_stream_is_reported_and_its_text_kept(page):
    script(page, chunk([("So far", None)]))
    press(page, "Compare")
    assert "connection closed" in page.get_by_role("alert").text_content()
    assert page.locator(".answer").all_text_contents() == ["So far", ""]
    assert page.locator(".verdict").text_content() == ""


def test_stop_is_no_error_and_the_next_run_works(page):
    held = []
    page.route(CHAT, lambda route: held.append(route), times=1)
    with page.expect_request(CHAT):
        page.get_by_role("button", name="Compare").click()
    press(page, "Stop")
    assert page.locator(".state").all_text_contents() == ["Stopped", "Stopped"]
    assert page.get_by_role("alert", include_hidden=True).text_content() == ""
    page.unroute_all(behavior="ignoreErrors")
    press(page, "Run")
    assert page.locator(".state").text_content().startswith("20 tokens")


def test_a_few_tokens_are_too_short_to_time(page):
    page.get_by_label("Max tokens").fill("5")
    press(page, "Compare")
    assert page.locator(".verdict").text_content() == "The same answer, too short to time."


def test_the_right_key_clears_the_error_of_a_wrong_one(page):
    page.get_by_label("API key").fill("wrong")
    press(page, "Run")
    expect(page.locator("#error")).to_contain_text("refused")
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("API key").blur()
    expect(page.locator("#error")).to_be_empty()


@pytest.mark.parametrize(("prompt", "shown"), [("abc", ".answer"), ("x" * 600, "#error")], ids=["answer", "error"])
def test_on_a_phone_the_outcome_comes_into_view(page, prompt, shown):
    page.set_viewport_size({"width": 390, "height": 520})
    page.locator("#prompt").fill(prompt)
    press(page, "Run")
    expect(page.locator(shown)).to_be_in_viewport(timeout=2000)


@pytest.mark.parametrize("width", [320, 390, 760, 1280])
def test_long_figures_neither_move_the_answer_nor_overflow(page, width):
    page.set_viewport_size({"width": width, "height": 520})
    press(page, "Compare")
    card = page.locator(".run").first

    def top_of_answer(*texts):
        card.locator(".state, dd").evaluate_all("(all, to) => all.forEach((e, i) => e.innerText = to[i])", [*texts])
        return card.locator(".answer").bounding_box()["y"] - card.bounding_box()["y"]

    short = top_of_answer("Running", "1 ms", "1.0", "1.00")
    assert top_of_answer("4096 tokens, cut at the limit", "12345 ms", "12345.6", "12.34") == short
    assert card.locator("dd").evaluate_all("all => all.map(e => e.scrollWidth - e.clientWidth)") == [0, 0, 0]


def test_text_that_examples_replaced_can_be_had_back(page):
    press(page, "Summary"), press(page, "Extraction"), press(page, "Restore my text")
    assert page.locator("#prompt").input_value() == "abc " * 30


def test_a_failed_run_says_so_and_the_focus_stays(page):
    script(page, {"error": {"message": "A bad step"}})
    page.locator("#compare").press("Enter")
    expect(page.locator(".state")).to_have_text(["Failed", "Not run"])
    expect(page.locator("#compare")).to_be_focused()


def test_the_page_opens_while_the_model_loads_and_notices_when_it_is_ready(browser):
    with listen("127.0.0.1", 0) as listener, starting(listener), browser.new_page() as page:
        response = page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert response.headers["content-type"].startswith("text/html")
        page.locator("#prompt").fill("Typed meanwhile")
        press(page, "Run")
        expect(page.locator("#error")).to_contain_text("still loading")
        page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "tiny"}]}))
        expect(page.locator("#model")).to_have_text("tiny")
        expect(page.locator("#error")).to_be_empty()
        assert page.locator("#prompt").input_value() == "Typed meanwhile"


@pytest.mark.parametrize("field", ["#prompt", "#prediction"])
def test_restoring_never_overwrites_newer_text_and_loses_none(page, field):
    page.get_by_text("Prediction:").click()
    press(page, "Summary")
    page.locator(field).fill("Newer")
    assert page.get_by_role("button", name="Restore my text").is_hidden()
    press(page, "Extraction"), press(page, "Restore my text")
    assert page.locator(field).input_value() == "Newer"
    page.locator(field).fill("")
    press(page, "Restore my text")
    assert page.locator("#prompt").input_value() == "abc " * 30


def test_a_new_error_replaces_the_old_one(page):
    page.get_by_label("API key").fill("wrong")
    page.get_by_label("API key").blur()
    expect(page.get_by_text("refused this API key")).to_be_visible()
    page.locator("#prompt").fill("")
    press(page, "Run")
    assert "Type a prompt" in page.inner_text("body") and "refused" not in page.inner_text("body")
    page.get_by_label("Temperature").fill("5")
    press(page, "Run")
    assert page.locator("#error").text_content() == ""


@pytest.mark.parametrize(("field", "value"), [("#prompt", "x" * 600), ("#key", "wrong")], ids=["prompt", "key"])
def test_a_run_that_fails_at_once_keeps_the_last_answer(page, field, value):
    press(page, "Compare")
    before = page.locator(".verdict, .runs").all_text_contents()
    page.locator("#prompt").fill("And then?")
    page.locator(field).fill(value)
    press(page, "Run")
    assert page.locator("#error").text_content()
    assert page.locator(".verdict, .runs").all_text_contents() == before


def stream_by_hand(page):
    """Returns a function that sends the current run an event, at a time that the page's clock then shows."""
    page.evaluate("""() => {
        const pass = window.fetch;
        window.now = 0;
        performance.now = () => window.now;
        window.fetch = async (path, options) => path.endsWith("models") ? pass(path, options) :
            new Response(new ReadableStream({ start: (stream) => { window.stream = stream; } }));
    }""")

    def send(event, milliseconds=0):
        page.evaluate(
            """async ([data, now]) => {
                window.now = now;
                window.stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
                await new Promise((resolve) => setTimeout(resolve));
            }""",
            [event if event == "[DONE]" else json.dumps(event), milliseconds],
        )

    return send


@pytest.mark.parametrize(
    ("milliseconds", "words"),
    [(200, " 0.50.*: slower"), (100, " 1.00.*: no faster"), (50, " 2.00.*: faster")],
)
def test_the_verdict_says_whether_speculation_was_faster_or_slower(page, milliseconds, words):
    send = stream_by_hand(page)
    page.locator("#compare").click()
    for taken in (milliseconds, 100):
        send(chunk([("x", None)]))
        send(chunk([("x", None)] * 21), taken)
        send("[DONE]")
    assert re.search(words, page.locator(".verdict").text_content())


@pytest.mark.parametrize(("width", "height"), [(390, 720), (320, 520), (1280, 720)])
def test_the_newest_text_and_stop_stay_in_view_unless_the_reader_scrolls_away(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    send = stream_by_hand(page)
    lines = chunk([("A line\n", None)] * 30 + [("newest", None)])
    page.locator("#compare").click()
    for card in range(2):
        for _ in range(2):
            send(lines)
            newest = page.locator(".answer").nth(card).locator("span").last
            expect(newest).to_be_in_viewport(ratio=1, timeout=2000)
            box = newest.bounding_box()
            assert box["y"] + box["height"] <= page.locator("#composer").bounding_box()["y"]
            expect(page.locator("#stop")).to_be_in_viewport(ratio=1, timeout=2000)
        if card == 0:
            send("[DONE]")
    page.evaluate("scrollTo(0, 0)")
    send(lines)
    assert page.evaluate("scrollY") == 0
    expect(page.locator("#stop")).to_be_in_viewport(ratio=0.9, timeout=2000)


def test_the_legend_explains_each_source_without_hovering(page):
    text = page.inner_text("#legend")
    assert "history earlier answers" in text
    assert all(re.search(rf"^{source.label} \w+ \w+", text, re.MULTILINE) for source in Source)


def say(page, text, button="Run"):
    """Returns the body of the turn's first request."""
    page.locator("#prompt").fill(text)
    with page.expect_request(CHAT) as sent:
        press(page, button)
    return sent.value.post_data_json


def hand_over(page, how, name, data):
    """Pastes or drops a file."""
    page.locator("#prompt").evaluate(
        """(target, [how, name, bytes]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
            const init = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
            target.dispatchEvent(how === "paste" ? new ClipboardEvent(how, init) : new DragEvent(how, init));
        }""",
        [how, name, list(data)],
    )


def picture_part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    save_tiny_vision(folder, "smolvlm")
    with hosting(folder) as hosted:
        yield hosted


@pytest.mark.parametrize(("width", "height"), [(1280, 800), (390, 720)], ids=["desktop", "phone"])
def test_a_conversation_of_three_turns_with_a_picture(browser, seeing, width, height, tmp_path):
    picture = picture_bytes(1, (96, 64))
    questions = ["What is this?", "Which colour?", "Are you sure?"]
    answers = ["A pattern of dots.", "Red and red and red and red and red.", "Yes."]
    with browser.new_page(viewport={"width": width, "height": height}) as page:
        page.goto(seeing.url)
        page.get_by_text("System prompt").click()
        page.get_by_role("textbox", name="System prompt").fill("Be brief.")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add a picture").click()
        chooser.value.set_files({"name": "dots.png", "mimeType": "image/png", "buffer": picture})
        bodies = []
        for question, answer, button in zip(questions, answers, ["Run", "Compare", "Run"], strict=True):
            with seeing.saying(answer):
                bodies.append(say(page, question, button))
            assert page.locator("#error").text_content() == ""
            assert page.locator("#prompt").input_value() == ""
            expect(page.locator(".answer").last).to_be_in_viewport(ratio=1)
            expect(page.locator("#prompt")).to_be_in_viewport(ratio=1)
        page.screenshot(path=tmp_path / "conversation.png", full_page=True)

        assert bodies[2]["messages"] == [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [picture_part(picture), {"type": "text", "text": questions[0]}]},
            {"role": "assistant", "content": answers[0]},
            {"role": "user", "content": questions[1]},
            {"role": "assistant", "content": answers[1]},
            {"role": "user", "content": questions[2]},
        ]
        assert bodies[0]["cache_salt"] != bodies[1]["cache_salt"] == bodies[2]["cache_salt"]
        assert page.locator(".question").all_text_contents() == questions
        assert page.locator(".answer").all_text_contents() == [answers[0], answers[1], answers[1], answers[2]]
        compared = page.locator(".turn").nth(1)
        assert compared.locator(".verdict").text_content().startswith("The same answer")
        assert compared.locator("[data-mode=auto] [data-source]").count() > 0
        assert page.get_by_alt_text("dots.png").evaluate("picture => picture.naturalWidth") == 96
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        press(page, "New chat")
        with seeing.saying("Hello."):
            assert [message["content"] for message in say(page, "Hi")["messages"]] == ["Be brief.", "Hi"]
        assert page.locator(".turn").count() == 1


def test_pictures_are_pasted_dropped_removed_and_kept_when_a_run_fails(page):
    list_models(page, {"id": "tiny", "sees_images": True})
    expect(page.get_by_role("button", name="Add a picture")).to_be_visible()
    pictures = [picture_bytes(seed, (16, 16)) for seed in range(3)]
    for how, name, picture in zip(["paste", "drop", "drop"], "abc", pictures, strict=True):
        hand_over(page, how, name, picture)
    hand_over(page, "drop", "notes.png", b"Only text")
    expect(page.locator("#error")).to_have_text("Not a PNG, JPEG, WebP or GIF picture: notes.png")
    press(page, "Remove b")
    script(page, {"error": {"message": "A bad step"}})
    assert say(page, "")["messages"][0]["content"] == [picture_part(pictures[0]), picture_part(pictures[2])]
    assert page.locator("#attached img").count() == 2


def test_one_text_model_with_an_alias_has_no_picker_and_takes_no_picture(page):
    expect(page.locator("#model")).to_have_text("tiny")
    assert page.locator("#models").is_hidden() and page.locator("#attach").is_hidden()
    hand_over(page, "paste", "a.png", picture_bytes(0, (16, 16)))
    expect(page.locator("#error")).to_have_text("tiny can't see pictures.")


def test_the_picker_knows_every_model_and_sends_the_chosen_one(page):
    list_models(
        page,
        {"id": "vectors", "task": "embed"},
        {"id": "eyes", "task": "generate", "sees_images": True},
        {"id": "tiny", "task": "generate", "parent": "eyes"},
    )
    options = page.locator("#models option")
    expect(options).to_have_text(["vectors (embeddings only)", "eyes (sees pictures)", "tiny (adapter of eyes)"])
    assert options.evaluate_all("all => all.map(option => option.disabled)") == [True, False, False]
    page.get_by_label("Model").select_option("eyes")
    assert page.locator("#attach").is_visible()
    page.get_by_label("Model").select_option("tiny")
    assert page.locator("#attach").is_hidden()
    assert say(page, "abc")["model"] == page.locator(".answered-by").inner_text() == "tiny"


def test_the_last_message_can_be_edited_and_is_then_answered_afresh(page):
    say(page, "First")
    before = say(page, "Second")
    press(page, "Edit this message")
    assert page.locator("#prompt").input_value() == "Second"
    after = say(page, "Changed")
    assert after["messages"] == [*before["messages"][:2], {"role": "user", "content": "Changed"}]
    assert after["cache_salt"] != before["cache_salt"]
    assert page.locator(".question").all_text_contents() == ["First", "Changed"]
