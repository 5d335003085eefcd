"""How much the benchmark measures."""

from dataclasses import dataclass

from lookup.engine.params import DtypeName
from lookup.runners.validation.comparison import SLOTS_NEEDED


@dataclass(frozen=True)
class Workload:
    device: str = "cuda"
    dtype: DtypeName = "bfloat16"
    contexts: tuple[int, ...] = (1024, 16384)
    drafts: tuple[int, ...] = (8, 32, 64)  # nodes
    concurrencies: tuple[int, ...] = (1, 8, 64)  # requests at once
    prompt: int = 512  # tokens, for throughput
    answer: int = 256
    recordings: int = 6
    recorded_tokens: int = 256  # of each prompt and answer, at most
    positions: int = 512  # at which a decode step is compared with a drafted one
    span: int = 128  # weights that share a scale, in the quantized rows
    repeats: int = 30
    bandwidth_bytes: int = 2**31

    @property
    def max_model_len(self) -> int:
        longest_step = self.contexts[-1] + 1 + self.drafts[-1]
        return max(longest_step, self.prompt + self.answer, 2 * self.recorded_tokens, self.positions, SLOTS_NEEDED)


FULL = Workload()
SMOKE = Workload(
    device="cpu",
    dtype="float32",
    contexts=(4, 8),
    drafts=(2,),
    concurrencies=(1, 2),
    prompt=3,
    answer=4,
    recordings=1,
    recorded_tokens=5,
    positions=4,
    span=32,
    repeats=1,
    bandwidth_bytes=2**16,
)
