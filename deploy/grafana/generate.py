"""The two dashboards. `make dashboards` writes their JSON."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.panels import (
    RECENT,
    SHOWN,
    Panel,
    bars,
    build_dashboard,
    figure,
    graph,
    percentiles,
    quantile,
    rate,
    ratio,
    series,
)

FOLDER = Path(__file__).parent / "dashboards"

RESPONSES = "http_requests_total"
FINISHED = "request_success_total"
DRAFTS = "spec_decode_num_drafts_total"
DRAFTED = "spec_decode_num_draft_tokens_total"
ACCEPTED = "spec_decode_num_accepted_tokens_total"
STEPS = "decode_steps_total"
STEP_SECONDS = "step_time_seconds_sum"
DRAFTER_SECONDS = "spec_decode_drafter_seconds_total"
DRAFTER_PASSES = "spec_decode_drafter_passes_total"
PER_TOKEN = "request_time_per_output_token"
# One server may have several models.
PLACE = "{{model_name}} on {{instance}}"
BY_PLACE = "instance, model_name"


def share(part: str, whole: str, by: str = "", window: str = RECENT) -> str:
    return ratio(rate(part, by=by, window=window), rate(whole, by=by, window=window))


def tokens_per_step() -> Panel:
    return figure(
        "Tokens per step",
        "Tokens that a request gains in a step. Without speculation it is 1, so the rest is what drafts add.",
        "none",
        f"1 + {share(ACCEPTED, STEPS, window=SHOWN)}",
        {None: "text", 1.1: "green"},
    )


def time_per_token() -> Panel:
    return figure(
        "Time per token, p50",
        "The median request's mean time for a token after its first. Speculation lowers this.",
        "s",
        quantile(0.5, PER_TOKEN, window=SHOWN),
    )


def serving() -> Dashboard:
    failed = 'finished_reason="error"'
    routed = rate(RESPONSES, 'route=~"/v1/.*"', 'status=~"[45].."', by="status")
    # A wrong key or origin is refused before routing. The 404s there are mostly a router's probes.
    unrouted = rate(RESPONSES, 'route="other"', 'status=~"401|403"', by="status")
    unhealthy = rate(RESPONSES, 'route="/health"', 'status="503"', by="instance", window="1m")
    summary = [
        figure(
            "Healthy servers",
            "Servers that answer scrapes now, have no dead model, and have failed no health check in the last minute.",
            "none",
            f"count(min by (instance) ({series('model_up')}) == 1 unless on (instance) {unhealthy} > 0) or vector(0)",
            {None: "red", 1: "green"},
        ),
        figure(
            "Failed requests",
            "The share of requests that the engine failed, also in the middle of a stream.",
            "percentunit",
            ratio(rate(FINISHED, failed, window=SHOWN), rate(FINISHED, window=SHOWN)),
            {None: "green", 0.01: "orange", 0.05: "red"},
        ),
        figure(
            "Requests",
            "Requests that ended in the time shown.",
            "short",
            f"round(sum(increase({series(FINISHED)}[{SHOWN}])))",
        ),
        figure(
            "First token, p95",
            "19 requests in 20 got their first token within this time.",
            "s",
            quantile(0.95, "time_to_first_token", window=SHOWN),
        ),
        time_per_token(),
        tokens_per_step(),
    ]
    traffic = [
        graph(
            "Requests",
            "Requests that end, by reason. `abort` is a client that hung up.",
            "reqps",
            {"{{finished_reason}}": rate(FINISHED, by="finished_reason")},
            stacked=True,
        ),
        graph(
            "Tokens",
            "Tokens in and out. The prompt's include those from the prefix cache.",
            "suffix: tokens/s",
            {"prompt": rate("prompt_tokens_total"), "generated": rate("generation_tokens_total")},
        ),
        graph(
            "Errors",
            "Error responses of the API by status, and requests that the engine failed, whose stream may have "
            "begun with a 200. 429 is a full queue, and 499 a client that hung up.",
            "reqps",
            {
                "HTTP {{status}}": f"{routed} or {unrouted}",
                "engine": rate(FINISHED, failed),
            },
        ),
    ]
    latency = [
        percentiles("First token", "From a request's arrival to its first token.", "time_to_first_token"),
        percentiles("Time per token", "A request's mean time for a token after its first.", PER_TOKEN),
        percentiles("Whole request", "From a request's arrival to its last token.", "e2e_request_latency"),
    ]
    capacity = [
        graph(
            "Queue",
            "Requests being computed, and those that wait for admission.",
            "short",
            {state: f"sum({series(f'num_requests_{state}')})" for state in ("running", "waiting")},
            stacked=True,
        ),
        percentiles("Time in the queue", "How long a request waits for admission.", "request_queue_time"),
        graph(
            "Overload",
            "Requests refused for a full queue or memory budget, and those preempted for a full KV cache.",
            "reqps",
            {"refused": rate("admission_rejections_total"), "preempted": rate("num_preemptions_total")},
        ),
        graph(
            "KV cache",
            "The share of KV slots, window slots and recurrent states that running requests hold. "
            "The prefix cache uses the rest.",
            "percentunit",
            {
                PLACE: series("kv_cache_usage_perc"),
                f"{PLACE} windows": series("window_cache_usage_perc"),
                f"{PLACE} states": series("state_cache_usage_perc"),
            },
        ),
        graph(
            "Prefix cache hits",
            "The share of prompt tokens that were not computed again.",
            "percentunit",
            {PLACE: share("prefix_cache_hits_total", "prefix_cache_queries_total", by=BY_PLACE)},
        ),
        graph(
            "Device busy",
            "The share of the time that the device works on a step. Under load, the rest is lost to the host.",
            "percentunit",
            {PLACE: rate("device_busy_seconds_total", by=BY_PLACE)},
        ),
        graph(
            "Device memory",
            "Memory taken on the GPU. On a CPU, the process's resident memory.",
            "bytes",
            {PLACE: series("device_memory_bytes")},
        ),
    ]
    for panel in capacity[3:]:
        panel.span(6)
    models = [
        graph(
            "Models up",
            "The servers on which each model is alive.",
            "none",
            {"{{model_name}}": f"sum by (model_name) ({series('model_up')})"},
        ),
        graph(
            "Requests by model",
            "Successful responses of the API to requests for a model's work. A base model's include its adapters'.",
            "reqps",
            {
                "{{model_name}}": rate(
                    RESPONSES, 'route!~"/|/health|/metrics|/v1/models.*"', 'status="200"', by="model_name"
                )
            },
            stacked=True,
        ),
        graph(
            "Requests by adapter",
            "Requests that named a LoRA adapter.",
            "reqps",
            {"{{adapter}}": rate("adapter_requests_total", by="adapter")},
            stacked=True,
        ),
    ]
    images = [
        graph(
            "Images",
            "Images in prompts, and those that had to be encoded. The rest came from a cache.",
            "suffix: images/s",
            {"in prompts": rate("prompt_images_total"), "encoded": rate("image_encoding_time_seconds_count")},
        ),
        percentiles("Image encoding", "The vision tower's time for an image.", "image_encoding_time"),
    ]
    for panel in images:
        panel.span(12)
    pooling = [
        graph(
            "Pooled tokens",
            "Tokens that were embedded or scored.",
            "suffix: tokens/s",
            {"{{model_name}}": rate("pooling_tokens_total", by="model_name")},
        ),
        percentiles("Pooling request", "From a request's arrival to its embeddings or scores.", "pooling_latency"),
        graph(
            "Pooling queue",
            "Inputs that are not yet embedded or scored.",
            "short",
            {"{{model_name}}": f"sum by (model_name) ({series('pooling_inputs_waiting')})"},
        ),
    ]
    return build_dashboard(
        "serving",
        "Is it healthy, how fast is it, and is speculation paying?",
        {
            "Over the time shown": summary,
            "Traffic": traffic,
            "Latency": latency,
            "Capacity": capacity,
            "Models": models,
            "Images": images,
            "Embeddings and reranking": pooling,
        },
    )


def speculation() -> Dashboard:
    by_position = rate("spec_decode_num_accepted_tokens_per_pos_total", by="position", window=SHOWN)
    summary = [
        tokens_per_step(),
        time_per_token(),
        figure(
            "Tokens from drafts",
            "The share of generated tokens that were drafted, and so took no step of their own.",
            "percentunit",
            share(ACCEPTED, "generation_tokens_total", window=SHOWN),
        ),
        figure(
            "Acceptance rate",
            "Accepted tokens over drafted ones. Only one branch of a tree can be accepted, so a low rate can pay.",
            "percentunit",
            share(ACCEPTED, DRAFTED, window=SHOWN),
        ),
        figure(
            "Steps with a draft",
            "The share of decode steps that verified a draft.",
            "percentunit",
            share(DRAFTS, STEPS, window=SHOWN),
        ),
        figure(
            "Time spent drafting",
            "The share of step time that goes to finding drafts. Verifying them is part of the forward pass.",
            "percentunit",
            ratio(rate(STEP_SECONDS, 'phase="draft"', window=SHOWN), rate(STEP_SECONDS, window=SHOWN)),
        ),
    ]
    gain = [
        graph(
            "Tokens per step",
            "Tokens that a request gains in a step. Without speculation it is 1.",
            "none",
            {"all steps": f"1 + {share(ACCEPTED, STEPS)}", "steps with a draft": f"1 + {share(ACCEPTED, DRAFTS)}"},
        ),
        graph(
            "Accepted tokens by source",
            "Which source proposed the tokens that were accepted.",
            "suffix: tokens/s",
            {"{{source}}": rate(ACCEPTED, by="source")},
            stacked=True,
        ),
        bars(
            "Acceptance by position",
            "The share of drafts whose token at this depth, from 0, was accepted, over the time shown.",
            "percentunit",
            f"({by_position} > 0) / scalar({rate(DRAFTS, window=SHOWN)})",
            "position",
        ),
    ]
    cost = [
        graph(
            "Acceptance rate by source",
            "Accepted tokens over drafted ones.",
            "percentunit",
            {"all": share(ACCEPTED, DRAFTED), "{{source}}": share(ACCEPTED, DRAFTED, by="source")},
        ),
        graph(
            "Wasted drafts",
            "Draft tokens that were computed and rejected, by source.",
            "suffix: tokens/s",
            {"{{source}}": f"{rate(DRAFTED, by='source')} - {rate(ACCEPTED, by='source')}"},
            stacked=True,
        ),
        graph(
            "Step time by phase",
            "The mean time of a step. Steps that compute prompts count too.",
            "s",
            {"{{phase}}": share(STEP_SECONDS, "step_time_seconds_count", by="phase")},
            stacked=True,
        ),
    ]
    batch_steps = rate("step_time_seconds_count", 'phase="draft"')
    drafter = [
        graph(
            "Drafter tokens per step",
            "Tokens that a request gains in a step from the trained drafter. It is 0 if none is loaded.",
            "none",
            {"drafter": ratio(rate(ACCEPTED, 'source="drafter"'), rate(STEPS))},
        ),
        graph(
            "Drafter time per step",
            "The trained drafter's mean time in a step. It is part of the draft phase.",
            "s",
            {"drafter": ratio(rate(DRAFTER_SECONDS), batch_steps)},
        ),
        graph(
            "Drafter passes per step",
            "A pass runs only when its expected gain pays for it, so there are few during a long copy.",
            "none",
            {"drafter": ratio(rate(DRAFTER_PASSES), batch_steps)},
        ),
    ]
    return build_dashboard(
        "speculation",
        "What do drafts gain, and what do they cost?",
        {"Over the time shown": summary, "Gain": gain, "Cost": cost, "Trained drafter": drafter},
    )


def render() -> dict[Path, str]:
    """The text of each dashboard's file."""
    return {
        FOLDER / f"{build.__name__}.json": json.dumps(build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
        for build in (serving, speculation)
    }


if __name__ == "__main__":
    for file, text in render().items():
        file.write_text(text)
