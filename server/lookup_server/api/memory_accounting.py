"""Memory accounting: the bytes that a job and its answer take in CPython. A test compares them with real use."""

from collections.abc import Callable
from contextvars import ContextVar

from lookup import Output
from lookup.multimodal.prompt import ImagePrompt
from lookup_server.api.job import Job

# Takes bytes from the budget, for the request that this thread prepares.
HOLD: ContextVar[Callable[[int], None]] = ContextVar("hold", default=lambda size: None)

_CHOICE = 8 * 2**10
_PROMPT_TOKEN = 8  # in the job's array, and in the engine's
_PREDICTED_CHARACTER = 48
_GRAMMAR = 2**18
_GRAMMAR_CHARACTER = 200
_BIAS = 128
_STOP_ID = 100
_TOKEN = 400
_LOGPROB = 400
_ALTERNATIVE = 130


def job_bytes(job: Job) -> int:
    """While it is queued. What running choices take beyond that is bounded by --max-num-seqs."""
    params = job.params
    each = params.n * _CHOICE + len(params.prediction or "") * _PREDICTED_CHARACTER
    each += len(params.outline or "") * _PREDICTED_CHARACTER
    each += len(params.logit_bias) * _BIAS + len(params.stop_token_ids) * _STOP_ID
    each += _GRAMMAR + len(params.grammar) * _GRAMMAR_CHARACTER if params.grammar else 0
    return len(job.prompts) * each + sum(map(len, job.prompts)) * _PROMPT_TOKEN + echo_bytes(job) + _image_bytes(job)


def _image_bytes(job: Job) -> int:
    """The files, as the engine's process holds them. This process's copy was counted when it was read."""
    prompts = [prompt for prompt in job.prompts if isinstance(prompt, ImagePrompt)]
    return sum(len(image.picture.data) for prompt in prompts for image in prompt.images)


def echo_bytes(job: Job) -> int:
    scored = sum(map(len, job.prompts)) * job.params.n if job.params.prompt_logprobs else 0
    return scored * (_TOKEN + _ALTERNATIVE * (job.params.logprobs or 0))


def output_bytes(output: Output) -> int:
    if not output.tokens or output.tokens[0].logprob is None:
        return len(output.tokens) * _TOKEN
    return len(output.tokens) * (_TOKEN + _LOGPROB + _ALTERNATIVE * len(output.tokens[0].top_logprobs))
