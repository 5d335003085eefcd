"""Records a real model's answers, as token ids, for the GPU benchmark to force through a model with random weights."""

import argparse
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.suite import run
from lookup import Engine, SamplingParams

FILE = Path(__file__).with_suffix(".jsonl")
_ANSWER_TOKENS = 200

_CODE = '''def read_prices(path):
    """Return the price of each item in a CSV file."""
    d = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            name, price = line.strip().split(",")
            d[name] = float(price)
    return d


def total(d, basket):
    """Return what the basket costs, with a tenth off above 100."""
    cost = sum(d[name] * count for name, count in basket.items())
    if cost > 100:
        cost = cost * 0.9
    return round(cost, 2)
'''
_NOTICE = (
    "The town library will close for repairs on 3 March and is expected to open again on 14 April. The roof of the "
    "reading room has leaked since the autum, and the heating system must be replaced. While the building is closed, "
    "a mobile library will stop at the market square on Tuesdays and Fridays from ten to four. Books that are due in "
    "this period can be returned to the box beside the post office, and no fines will be charged. The children's "
    "story hour moves to the community hall, and the local history collection can be seen by apointment only."
)
PROMPTS = (
    ("edit", f"```python\n{_CODE}```\nRename the variable d to prices, and show the whole code."),
    ("edit", f"Correct the spelling in this notice, and change nothing else:\n\n{_NOTICE}"),
    ("grounded", f"{_NOTICE}\n\nList what a reader needs to know while the library is closed."),
    ("grounded", f"```python\n{_CODE}```\nExplain what each function does, step by step."),
    ("open", "Why is the sea salty?"),
    ("open", "Write a short story about a lighthouse keeper."),
)


@dataclass(frozen=True)
class RecordedAnswer:
    model: str
    bucket: str
    prompt: list[int]
    answer: list[int]


def read_recordings() -> list[RecordedAnswer]:
    return [RecordedAnswer(**json.loads(line)) for line in FILE.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    model = parser.parse_args().model
    lines = []
    with Engine(model) as engine:
        for bucket, text in PROMPTS:
            prompt = engine.render([{"role": "user", "content": text}])
            answer = run(engine, prompt, SamplingParams(temperature=0, max_tokens=_ANSWER_TOKENS)).tokens
            lines.append(
                json.dumps(asdict(RecordedAnswer(model, bucket, prompt, answer)), separators=(",", ":")) + "\n"
            )
    FILE.write_text("".join(lines))


if __name__ == "__main__":
    main()
