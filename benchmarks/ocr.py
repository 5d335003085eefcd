"""Reads rendered pages with SmolVLM, against llama-server and transformers.

    python -m benchmarks.ocr --llama-server PROGRAM --gguf MODEL-F16.gguf --mmproj mmproj-F16.gguf

Each server gets each page once, so no cache or history has seen it, and the others are suspended meanwhile. All cut a
page into the same tiles. The run fails if their prompts differ by more than a line break.
"""

import argparse
import base64
import difflib
import io
import json
import shutil
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from typing import Any

import gguf
from PIL import Image, ImageDraw, ImageFont

from benchmarks.peer_servers import GENERATE_SERVER, LLAMA, TRANSFORMERS, GgufSetup, Peer, Servers
from lookup.host import usable_cores
from lookup.progress import silent
from lookup_server.bench.entrant import Entrant, first_chunk_tokens
from lookup_server.bench.own_server import start_server, wait_for_bigram_table

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
OURS = "lookup"
QUESTION = "Transcribe all the text on this page."
DECODE_TARGETS = {LLAMA: 1.5, TRANSFORMERS: 4.0}
CONTEXT = 4096
EDGES = (1024, 1536, 2048)  # At 512 llama-server would encode the one tile twice.
LINE_BREAK_TOKENS = 1  # llama-server has one more after the last row of tiles.

WARM_UP = "Notice\nThe library is closed on Monday."
PAGES = {
    "letter": (
        "Dear Ms. Alvarez,\n"
        "Thank you for your letter of 3 March about the water meter at 14 Mill Lane. Our engineer visited the house "
        "on 11 March and found that the meter had been fitted the wrong way round. We have replaced the meter, and "
        "we have cancelled the bill that was sent to you in February. A new bill will follow within ten working "
        "days. If you have already paid the February bill, we will return the money to your account. We are sorry "
        "for the trouble that this has caused.\n"
        "Yours sincerely,\nPeter Hall, Customer Services"
    ),
    "invoice": (
        "Invoice 2291\nCustomer: Northgate Primary School\nDate: 17 May\n"
        "Item: exercise books, Quantity: 200, Price: 90.00\n"
        "Item: drawing paper, Quantity: 40, Price: 64.00\n"
        "Item: pencil sharpeners, Quantity: 30, Price: 12.50\n"
        "Item: whiteboard markers, Quantity: 60, Price: 48.00\n"
        "Item: glue sticks, Quantity: 120, Price: 54.00\n"
        "Item: wooden rulers, Quantity: 35, Price: 21.00\n"
        "Total: 289.50\nPayment is due within thirty days."
    ),
    "manual": (
        "Cleaning the filter\n"
        "1. Switch the machine off, and pull the plug out of the socket.\n"
        "2. Open the small door at the bottom of the machine.\n"
        "3. Put a shallow dish under the filter to catch the water.\n"
        "4. Turn the filter to the left, and pull it out slowly.\n"
        "5. Rinse the filter under warm running water.\n"
        "6. Push the filter back in, and turn it to the right.\n"
        "7. Close the door, and switch the machine on again.\n"
        "Clean the filter once a month, or whenever the machine does not drain."
    ),
}


@dataclass(frozen=True)
class Reading:
    prompt_tokens: int
    first_token_seconds: float
    decode_tokens: int
    decode_seconds: float
    text: str


def page_url(text: str, edge: int) -> str:
    page = Image.new("RGB", (edge, edge), "white")
    lines = [line for paragraph in text.splitlines() for line in textwrap.wrap(paragraph, 56)]
    font = ImageFont.load_default(edge // 32)
    ImageDraw.Draw(page).multiline_text((edge // 20, edge // 20), "\n".join(lines), "black", font, spacing=edge // 56)
    file = io.BytesIO()
    page.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def mmproj_with_edge(mmproj: str, edge: int, folder: str) -> str:
    """llama-server has no flag for the size to which a picture is scaled, so it gets a copy of the file with ours."""
    copy: str = shutil.copy(mmproj, folder)
    reader = gguf.GGUFReader(copy, "r+")
    field = reader.fields[gguf.Keys.ClipVision.PREPROC_IMAGE_SIZE]
    field.parts[field.data[0]][0] = edge
    return copy


def peers(args: argparse.Namespace, folder: str) -> list[Peer]:
    setup = GgufSetup(gguf=args.gguf, threads=args.threads, context={"decode": CONTEXT})
    mmproj = mmproj_with_edge(args.mmproj, args.edge, folder)
    generate = (sys.executable, *GENERATE_SERVER, args.model, "--dtype", args.dtype, "--image-edge", str(args.edge))
    return [
        setup.peer(LLAMA, args.llama_server, f"--offline --no-ui --fit off --mmproj {mmproj}"),
        Peer(TRANSFORMERS, generate, ("decode",)),
    ]


def read(servers: Servers, entrant: Entrant, url: str, max_tokens: int, salt: str) -> Reading:
    content: Any = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    with servers.awake(entrant):
        stream = entrant.endpoint.stream(entrant.request([{"role": "user", "content": content}], max_tokens, salt))
    tokens = stream.usage["completion_tokens"]
    first = stream.pieces[0][0]
    return Reading(
        prompt_tokens=stream.usage["prompt_tokens"],
        first_token_seconds=first - stream.started,
        decode_tokens=tokens - first_chunk_tokens(entrant, stream, tokens, None),
        decode_seconds=stream.ended - first,
        text=stream.text,
    )


def race(args: argparse.Namespace) -> dict[str, list[Reading]]:
    processor = json.dumps({"size": {"longest_edge": args.edge}})
    flags = [args.model, "--device", "cpu", "--threads", str(args.threads), "--max-model-len", str(CONTEXT)]
    flags += ["--mm-processor-kwargs", processor, *([] if args.bigram_table else ["--no-bigram-table"])]
    with (
        tempfile.TemporaryDirectory() as folder,
        start_server(flags) as (endpoint, pid),
        Servers(args.threads) as servers,
    ):
        if args.bigram_table:
            wait_for_bigram_table(endpoint, True, silent)
        servers.adopt(endpoint, pid)
        entrants = [Entrant(OURS, endpoint, is_lookup=True), *servers.start(peers(args, folder), args.model, {})]
        if servers.failures:
            raise SystemExit("\n".join(servers.failures))
        for entrant in entrants:
            read(servers, entrant, page_url(WARM_UP, args.edge), 4, "warm-up")
        readings: dict[str, list[Reading]] = {entrant.name: [] for entrant in entrants}
        for name in args.pages:
            url = page_url(PAGES[name], args.edge)
            for entrant in entrants:
                reading = read(servers, entrant, url, args.max_tokens, name)
                readings[entrant.name].append(reading)
                print(describe(name, entrant.name, reading), flush=True)
    return readings


def describe(page: str, server: str, reading: Reading) -> str:
    words = reading.text.split()
    matches = difflib.SequenceMatcher(None, words, PAGES[page].split(), autojunk=False).get_matching_blocks()
    return (
        f"{page:8} {server:13} {reading.prompt_tokens} prompt tokens, "
        f"first token {reading.first_token_seconds:5.2f} s, "
        f"{reading.decode_tokens:3} more at {decode_speed([reading]):5.1f} tokens/s, "
        f"{sum(match.size for match in matches)} of {len(words)} words on the page"
    )


def decode_speed(readings: list[Reading]) -> float:
    seconds = sum(reading.decode_seconds for reading in readings)
    return sum(reading.decode_tokens for reading in readings) / seconds if seconds else float("nan")


def first_token_seconds(readings: list[Reading]) -> float:
    return sum(reading.first_token_seconds for reading in readings) / len(readings)


def report(readings: dict[str, list[Reading]]) -> None:
    lengths = {name: [reading.prompt_tokens for reading in each] for name, each in readings.items()}
    if any(max(page) - min(page) > LINE_BREAK_TOKENS for page in zip(*lengths.values(), strict=True)):
        raise SystemExit(f"The prompts differ in length, so the servers did not do the same work: {lengths}")
    print()
    for name, each in readings.items():
        print(f"{name:13} {decode_speed(each):6.1f} tokens/s, first token {first_token_seconds(each):5.2f} s")
    for name, target in DECODE_TARGETS.items():
        decoding = decode_speed(readings[OURS]) / decode_speed(readings[name])
        first_token = first_token_seconds(readings[name]) / first_token_seconds(readings[OURS])
        print(f"Against {name}: decoding {_verdict(decoding, target)}, first token {_verdict(first_token, 1.0)}")


def _verdict(ratio: float, target: float) -> str:
    return f"{ratio:.2f}x as fast (target {target:g}x, {'met' if ratio >= target else 'missed'})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-server", required=True, help="The program.")
    parser.add_argument("--gguf", required=True, help="The model's text part, for llama-server.")
    parser.add_argument("--mmproj", required=True, help="Its vision tower, for llama-server.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="For transformers.")
    parser.add_argument(
        "--edge", type=int, choices=EDGES, default=EDGES[0], help="A page's size in pixels. A tile has 512."
    )
    parser.add_argument("--pages", nargs="+", choices=PAGES, default=list(PAGES))
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--bigram-table", action="store_true", help="Wait until it is filled, and draft from it too.")
    report(race(parser.parse_args()))


if __name__ == "__main__":
    main()
