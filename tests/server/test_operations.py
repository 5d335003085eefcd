import openai
import pytest

HISTOGRAMS = """time_to_first_token inter_token_latency request_time_per_output_token e2e_request_latency
    request_queue_time request_prefill_time request_decode_time step_time"""
COUNTERS = """spec_decode_num_drafts spec_decode_num_draft_tokens spec_decode_num_accepted_tokens
    spec_decode_num_accepted_tokens_per_pos decode_steps prompt_tokens generation_tokens request_success
    admission_rejections num_preemptions prefix_cache_queries prefix_cache_hits http_requests"""
GAUGES = "num_requests_running num_requests_waiting kv_cache_usage_perc device_memory_bytes base_table_ratio info"


def ask(server):
    messages = [{"role": "user", "content": "Repeat this three times: one, two, three, four, five."}]
    return server.client.chat.completions.create(model=server.model, messages=messages, temperature=0, max_tokens=30)


def test_health_and_models(server):
    assert server.request("GET", "/health")[0] == 200
    assert [model.id for model in server.client.models.list()] == [server.model]
    assert server.client.models.retrieve(server.model).max_model_len == 4096
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("another")


def test_every_series_is_exported_with_the_models_name(server):
    ask(server)
    samples = server.samples()
    expected = [f"{name}_seconds_bucket" for name in HISTOGRAMS.split()] + [
        f"{name}_total" for name in COUNTERS.split()
    ]
    assert {f"lookup_{name}" for name in expected + GAUGES.split()} <= {sample.name for sample in samples}
    assert all(sample.labels["model_name"] == server.model for sample in samples)
    assert all(server.metric(f"{name}_seconds_sum") > 0 for name in HISTOGRAMS.split())


def test_counters_grow_by_the_figures_in_the_response(server):
    def counters():
        totals = {name: server.metric(f"{name}_total") for name in COUNTERS.split()}
        return {
            **totals,
            "http_requests": server.metric("http_requests_total", route="/v1/chat/completions", status="200"),
        }

    before = counters()
    completion = ask(server)
    after = counters()
    usage = completion.usage
    figures = completion.metrics["speculative_decoding"]
    assert figures["num_accepted_draft_tokens"] > 0
    assert {name: after[name] - before[name] for name in after} == {
        "spec_decode_num_drafts": figures["num_spec_steps"],
        "spec_decode_num_draft_tokens": figures["num_draft_tokens"],
        "spec_decode_num_accepted_tokens": figures["num_accepted_draft_tokens"],
        "spec_decode_num_accepted_tokens_per_pos": figures["num_accepted_draft_tokens"],
        "decode_steps": figures["num_decode_steps"],
        "prompt_tokens": usage.prompt_tokens,
        "generation_tokens": usage.completion_tokens,
        "prefix_cache_queries": usage.prompt_tokens,
        "prefix_cache_hits": usage.prompt_tokens_details.cached_tokens,
        "request_success": 1,
        "http_requests": 1,
        "admission_rejections": 0,
        "num_preemptions": 0,
    }


def test_unknown_paths_share_one_route_label(server):
    assert server.request("GET", "/no/such/page")[0] == 404
    assert server.metric("http_requests_total", route="other", status="404") >= 1
    assert "/no/such/page" not in server.request("GET", "/metrics")[1]


def test_the_phases_add_up_to_no_less_than_the_devices_time(server):
    ask(server)
    assert 0.5 < server.metric("device_busy_seconds_total") / server.metric("step_time_seconds_sum") <= 1
