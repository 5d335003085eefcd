"""SmolVLM with its real weights, in a server process, through both SDKs. Each picture is one tile."""

import json

import anthropic
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.asking import user
from tests.support.pictures import CHAT, MESSAGES, RESPONSES, file_of, image_part
from tests.support.servers import serving

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
TOKENS = 12


def drawn(draw):
    image = Image.new("RGB", (512, 512), "white")
    draw(ImageDraw.Draw(image))
    return image


CIRCLE = drawn(lambda pen: pen.ellipse((96, 96, 416, 416), "red"))
WORDS = drawn(lambda pen: pen.text((40, 220), "OPEN AT NINE", "black", ImageFont.load_default(60)))
# Each with its question, and what a right answer holds.
CASES = {
    "shape": (CIRCLE, "What shape is in this image?", "circle"),
    "text": (WORDS, "What does the text say?", "open at nine"),
}


@pytest.fixture(scope="module")
def expected():
    """transformers' answers, and the lengths of its prompts."""
    processor = AutoProcessor.from_pretrained(SMOLVLM, **ONE_TILE)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    answers = {}
    for name, (image, question, _) in CASES.items():
        messages = user([{"type": "image", "image": image}, {"type": "text", "text": question}])
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0, length:]
        answers[name] = processor.decode(tokens, skip_special_tokens=True), length
    return answers


@pytest.fixture(scope="module")
def smolvlm():
    flags = ["--no-bigram-table", "--max-model-len", 1024, "--mm-processor-kwargs", json.dumps(ONE_TILE)]
    with serving(SMOLVLM, "--device", "cpu", *flags) as server:
        yield server


def asking(name, path):
    image, question, _ = CASES[name]
    words = {"type": "input_text" if path == RESPONSES else "text", "text": question}
    return user([image_part(path, file_of(image)), words])


@pytest.mark.parametrize("name", CASES)
def test_both_sdks_get_transformers_answer(expected, smolvlm, name):
    answer, prompt_tokens = expected[name]
    assert CASES[name][2] in answer.lower()
    common = {"model": smolvlm.model, "temperature": 0}
    for mode in ("off", "auto"):
        chat = smolvlm.client.chat.completions.create(
            messages=asking(name, CHAT), max_tokens=TOKENS, extra_body={"speculation": {"mode": mode}}, **common
        )
        assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (answer, prompt_tokens)
    response = smolvlm.client.responses.create(input=asking(name, RESPONSES), max_output_tokens=TOKENS, **common)
    assert (response.output_text, response.usage.input_tokens) == (answer, prompt_tokens)
    with anthropic.Anthropic(base_url=smolvlm.url, api_key="unused", max_retries=0) as client:
        messages = asking(name, MESSAGES)
        greedy = {"temperature": 0}
        with client.messages.stream(
            model=smolvlm.model, messages=messages, max_tokens=TOKENS, extra_body=greedy
        ) as stream:
            assert stream.get_final_text() == answer
        assert client.messages.count_tokens(model=smolvlm.model, messages=messages).input_tokens == prompt_tokens


def test_each_picture_is_encoded_once_and_has_its_own_cache_entry(smolvlm):
    def ask(messages):
        return smolvlm.client.chat.completions.create(
            model=smolvlm.model, messages=messages, max_tokens=TOKENS, temperature=0
        )

    first = ask(asking("shape", CHAT))
    same_question = asking("shape", CHAT)
    same_question[0]["content"][0] = image_part(CHAT, file_of(WORDS))
    other = ask(same_question)
    assert other.usage.prompt_tokens == first.usage.prompt_tokens
    assert other.choices[0].message.content != first.choices[0].message.content
    said = {"role": "assistant", "content": first.choices[0].message.content.strip()}
    follow_up = ask([*asking("shape", CHAT), said, *user("Is it round?")])
    assert follow_up.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert smolvlm.metric("image_encoding_time_seconds_count") == 2
