"""What becomes of each flag of vLLM and llama-server. A flag that is neither here nor ours is refused as unknown."""

from dataclasses import dataclass
from typing import Literal

from lookup_server.cli.peer_drafter import DRAFTER_FLAGS

RENAMED = {
    **dict.fromkeys(("-m", "-hf", "-hfr", "--hf-repo"), "--model"),
    **dict.fromkeys(("-c", "--ctx-size", "--kv-unified-per-slot"), "--max-model-len"),
    **dict.fromkeys(("-np", "--parallel"), "--max-num-seqs"),
    **dict.fromkeys(("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"), "--kv-cache-dtype"),
    **dict.fromkeys(("--no-enable-prefix-caching", "--no-cache-prompt"), "--no-prefix-cache"),
    **dict.fromkeys(("-n", "--predict", "--n-predict"), "--max-new-tokens"),
    **dict.fromkeys(("--no-ui", "--no-webui"), "--no-playground"),
    **dict.fromkeys(("--gpu-layers", "--n-gpu-layers"), "-ngl"),
    **dict.fromkeys(("--no-mmproj", "--no-mmproj-auto"), "--language-model-only"),
    "-mm": "--mmproj",
    "--convert": "--task",
    "-t": "--threads",
    "-tp": "--tensor-parallel-size",
    "-a": "--alias",
    "-q": "--quantization",
    "-s": "--seed",
    "-dev": "--device",
    "-hff": "--hf-file",
    "-hft": "--hf-token",
    "-rea": "--reasoning",
    "--temp": "--temperature",
    "--chat-template-file": "--chat-template",
    "--chat-template-kwargs": "--default-chat-template-kwargs",
    "--uvicorn-log-level": "--log-level",
    "--max-num-queued-reqs": "--max-queue",
    "--device-memory-utilization": "--gpu-memory-utilization",
}

Hardware = Literal["cpu", "one device"]


@dataclass(frozen=True, kw_only=True)
class Needless:
    """A flag that can neither change an answer nor weaken security, as long as its value matches."""

    takes: Literal["nothing", "value", "values", "on or off"] = "value"
    values: str = ".*"  # a pattern
    any_value_on: Hardware | None = None  # where the value doesn't matter
    otherwise: str = ""  # the remedy


_SWITCH = Needless(takes="nothing")
_ZERO = r"0(\.0*)?"
_ONE = r"1(\.0*)?"

_TENSOR_PARALLEL = (
    "--tensor-parallel-size divides a model equally among one machine's GPUs. For more, put servers behind a router."
)
_WHOLE = (
    "A model is never divided between a GPU and the CPU. Leave the flag out, try smaller weights, or pass --device cpu."
)
_POOLING = "Pooling is read from the model's files. Leave the flag out."
_SAMPLERS = "The samplers are the penalties, temperature, top-k, top-p and min-p. Leave the flag out."
_IN_CONFIG = "Set it in the config.json of a local copy of the model."
NO_TLS = "Put a proxy that ends TLS in front."
USE_PROXY = "Put a proxy that does this in front."


def _all(flags: str, what: Needless | str) -> dict[str, Needless | str]:
    return dict.fromkeys(flags.split(), what)


def _only(flags: str, values: str, otherwise: str) -> dict[str, Needless | str]:
    return _all(flags, Needless(values=values, otherwise=otherwise))


# Each of these may also be written with --no- in front.
_VLLM_SWITCHES = """
    --enable-auto-tool-choice --enable-reasoning --enable-chunked-prefill --async-scheduling --enforce-eager
    --trust-remote-code --trust-request-chat-template --allow-deprecated-quantization --use-fp64-gumbel
    --enable-expert-parallel --enable-eplb --enable-dbo --enable-ep-weight-filter --disable-custom-all-reduce
    --disable-nccl-for-dp-synchronization --disable-cascade-attn --disable-hybrid-kv-cache-manager --numa-bind
    --enable-flashinfer-autotune --enable-sleep-mode --enable-cumem-allocator --enable-extensible-kv-cache
    --kv-sharing-fast-prefill --enable-mamba-shared-prefix-checkpoint --enable-mamba-cache-stochastic-rounding
    --scheduler-reserve-full-isl --enable-prefill-hold --use-v2-block-manager --use-tqdm-on-load --monokernel
    --release-weight-page-cache --shuffle-safetensors-files --disable-frontend-multiprocessing
    --enable-lora --fully-sharded-loras --skip-mm-profiling --disable-chunked-mm-input --disable-mm-preprocessor-cache
    --interleave-mm-strings --mm-device-do-normalize
    --disable-log-stats --disable-log-requests --enable-log-requests --enable-log-outputs --enable-log-deltas
    --disable-uvicorn-access-log --log-error-stack --aggregate-engine-logging --enable-logging-iteration-details
    --kv-cache-metrics --cudagraph-metrics --enable-mfu-metrics --enable-per-request-metrics
    --enable-server-load-tracking --enable-prompt-tokens-details --enable-request-id-headers
    --enable-tokenizer-info-endpoint --disable-fastapi-docs --enable-offline-docs --allow-credentials
"""
_VLLM_VALUES = """
    --tool-call-parser --tool-parser-plugin --reasoning-parser --reasoning-parser-plugin --tokenizer-mode
    --chat-template-content-format --guided-decoding-backend --structured-outputs-config --config-format --model-impl
    --code-revision --safetensors-load-strategy --safetensors-prefetch-num-threads --safetensors-prefetch-block-size
    --model-loader-extra-config --max-parallel-loading-workers --pt-load-map-location
    --attention-backend --attention-config -ac --mamba-backend --mamba-prefill-backend --mamba-ssu-algorithm
    --gdn-prefill-backend --kda-prefill-backend --kda-decode-backend --moe-backend --linear-backend --kernel-config
    --compilation-config -cc -O --optimization-level --performance-mode --max-cudagraph-capture-size
    --max-seq-len-to-capture --distributed-executor-backend --distributed-timeout-seconds --all2all-backend
    --eplb-config --expert-placement-strategy --api-server-count -asc --renderer-num-workers
    --block-size --swap-space --num-gpu-blocks-override --prefix-caching-hash-algo --prefix-cache-retention-interval
    --prefix-match-unit --kv-offloading-size --kv-offloading-backend --mamba-block-size --mamba-cache-mode
    --mamba-cache-dtype --mamba-ssm-cache-dtype --mamba-cache-philox-rounds
    --max-num-batched-tokens --max-num-scheduled-tokens --max-num-partial-prefills --max-long-partial-prefills
    --long-prefill-token-threshold --num-scheduler-steps --scheduling-policy --async-scheduling-depth --stream-interval
    --spec-tokens --num-speculative-tokens --ngram-prompt-lookup-max --ngram-prompt-lookup-min
    --speculative-draft-tensor-parallel-size --speculative-max-model-len --speculative-disable-by-batch-size
    --media-io-kwargs --allowed-local-media-path --video-pruning-rate --encoder-cache-size
    --mm-processor-cache-gb --mm-processor-cache-type --mm-shm-cache-max-object-size-mb
    --mm-encoder-tp-mode --mm-encoder-attn-backend --max-loras --max-lora-rank --max-cpu-loras --lora-dtype
    --max-log-len --disable-access-log-for-endpoints --show-hidden-metrics-for-version --otlp-traces-endpoint
    --kv-cache-metrics-sample --profiler-config --shutdown-timeout --sse-keep-alive-interval
"""
_LLAMA_SWITCHES = """
    --jinja --cache-prompt -cb --cont-batching -nocb --no-cont-batching --no-context-shift --warmup --no-warmup
    --mmap --no-mmap --mlock -dio --direct-io -ndio --no-direct-io --repack -nr --no-repack --no-host --check-tensors
    --swa-full -kvu --kv-unified -no-kvu --no-kv-unified -kvo --kv-offload --op-offload --no-op-offload
    --cache-idle-slots --no-cache-idle-slots -bs --backend-sampling -e --escape --no-escape --no-skip-chat-parsing
    --spec-default --spec-draft-cpu-moe -cmoed --cpu-moe-draft --spec-draft-backend-sampling
    --no-spec-draft-backend-sampling --mmproj-auto --mmproj-offload --no-mmproj-offload --lora-init-without-apply
    --metrics --slots --no-slots --props --ui --webui --no-ui-mcp-proxy --no-webui-mcp-proxy -no-ag --no-agent
    --cors-credentials --no-cors-credentials --reuse-port --perf --no-perf -v --verbose --log-verbose --log-disable
    --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --log-jsonl --no-log-jsonl
"""
_LLAMA_VALUES = """
    -b --batch-size -ub --ubatch-size -tb --threads-batch --threads-http -to --timeout --sse-ping-interval
    -C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll -Cb --cpu-mask-batch -Crb --cpu-range-batch
    --cpu-strict-batch --prio-batch --poll-batch --numa -lm --load-mode -lzm --lazy-mode --sleep-idle-seconds
    -fitt --fit-target -fitc --fit-ctx --moe-cache-mib --keep -dt --defrag-thold --cache-reuse -cram --cache-ram
    -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step -sps --slot-prompt-similarity
    --slot-save-path -lcs --lookup-cache-static -lcd --lookup-cache-dynamic
    --draft --draft-n --draft-max --draft-min --draft-n-min --draft-p-min
    --draft-p-split -cd --ctx-size-draft -td --threads-draft -tbd --threads-batch-draft -devd --device-draft -ngld
    --gpu-layers-draft --n-gpu-layers-draft -ctkd --cache-type-k-draft -ctvd --cache-type-v-draft -otd
    --override-tensor-draft -ncmoed --n-cpu-moe-draft -Cd --cpu-mask-draft -Crd --cpu-range-draft --cpu-strict-draft
    --prio-draft --poll-draft -Cbd --cpu-mask-batch-draft -Crbd --cpu-range-batch-draft --cpu-strict-batch-draft
    --prio-batch-draft --poll-batch-draft
    --xtc-threshold --dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker --adaptive-decay
    --dynatemp-exp --mirostat-lr --mirostat-ent --reasoning-budget-message
    --mtmd-batch-max-tokens --media-path --tags
    --ui-config --webui-config --ui-config-file --webui-config-file --log-file -lv --verbosity --log-verbosity
"""
# llama-server has dozens of settings for speculation. Those that are not switches, above, all take one value.
NEEDLESS_PREFIXES = ("--spec-draft-", "--spec-ngram-")

# A string is the remedy for a flag that is refused.
FOREIGN: dict[str, Needless | str] = {
    **_all(_VLLM_SWITCHES + _VLLM_SWITCHES.replace(" --", " --no-") + _LLAMA_SWITCHES, _SWITCH),
    **_all("--enable-prefix-caching --no-language-model-only -ep -O0 -O1 -O2 -O3", _SWITCH),
    **_all(_VLLM_VALUES + _LLAMA_VALUES, Needless()),
    **dict.fromkeys(DRAFTER_FLAGS, Needless()),  # unless they name a drafter
    **_all("-fa --flash-attn -fit --fit --log-colors", Needless(takes="on or off")),
    **_all(
        "--cudagraph-capture-sizes --cuda-graph-sizes --ignore-patterns --numa-bind-nodes"
        " --numa-bind-cpus --collect-detailed-traces",
        Needless(takes="values"),
    ),
    # Where the model runs.
    **_only("-pp --pipeline-parallel-size -dp --data-parallel-size", "1", _TENSOR_PARALLEL),
    **_only("-dcp --decode-context-parallel-size -pcp --prefill-context-parallel-size --nnodes", "1", _TENSOR_PARALLEL),
    **_only("-mg --main-gpu", "0", "Pass --device cuda:N."),
    **_all("-sm --split-mode", Needless(values="none", any_value_on="one device", otherwise=_TENSOR_PARALLEL)),
    **_all("-ts --tensor-split", Needless(values=_ONE, any_value_on="one device", otherwise=_TENSOR_PARALLEL)),
    **_all("-ngl", Needless(values=r"all|auto|-1|9\d|\d{3,}", any_value_on="cpu", otherwise=_WHOLE)),
    **_all(
        "--cpu-offload-gb -ot --override-tensor -ncmoe --n-cpu-moe -ncffn --n-cpu-ffn",
        Needless(values=_ZERO, any_value_on="cpu", otherwise=_WHOLE),
    ),
    **_all(
        "-cmoe --cpu-moe -nkvo --no-kv-offload",
        Needless(takes="nothing", values=".+", any_value_on="cpu", otherwise=_WHOLE),
    ),
    **_all("--rpc --kv-transfer-config --headless", _TENSOR_PARALLEL),
    # What the model is.
    **_only(
        "--load-format",
        "auto|hf|pt|safetensors|fastsafetensors|instanttensor|runai_streamer|gguf|mistral",
        "The format is read from the files. Leave the flag out.",
    ),
    **_only("--pooling", "rank", _POOLING),
    **_only("--embd-normalize", "2", _POOLING),
    **_all("--pooler-config --override-pooler-config", _POOLING),
    **_only("--image-min-tokens --image-max-tokens", "-1", "Set an image's size with --mm-processor-kwargs."),
    **_all("-mmu --mmproj-url", "Download the file, and pass --mmproj."),
    **_all("--lora-scaled", "An adapter keeps the scale that it was trained with. Pass --lora."),
    **_all("--default-mm-loras", "A request names its adapter as its model. Pass --lora-modules."),
    **_all("--rope-scaling --rope-scale --rope-theta --rope-freq-base --rope-freq-scale --yarn-orig-ctx", _IN_CONFIG),
    **_all("--hf-overrides --hf-config-path --override-kv --disable-sliding-window", _IN_CONFIG),
    **_all("--tokenizer --tokenizer-revision", "The tokenizer is the model's own. Put another beside the weights."),
    **_all("-mu --model-url -dr --docker-repo", "Download the file, and name it as the model."),
    **_all("--models-dir --models-preset --models-max", "Name the models after `lookup serve`, or in --config."),
    # What an answer is.
    **_only("--dry-multiplier --xtc-probability --dynatemp-range --mirostat", _ZERO, _SAMPLERS),
    **_only("--typical --typical-p", _ONE, _SAMPLERS),
    **_only("--top-nsigma --top-n-sigma --adaptive-target", r"-[\d.]+", _SAMPLERS),
    **_all("--samplers --sampler-seq --sampling-seq --logits-processors", _SAMPLERS),
    **_all(
        "--ignore-eos -l --logit-bias --grammar --grammar-file -j --json-schema -jf --json-schema-file --reverse-prompt"
        " --return-tokens-as-token-ids --enable-force-include-usage",
        "Ask for this in each request.",
    ),
    **_only("--reasoning-format", "auto|deepseek", "Reasoning is always returned in its own field."),
    **_only("--reasoning-budget", "-1", "Only -1 and 0 are. Try --reasoning-effort."),
    **_only("--response-role", "assistant", "Leave the flag out."),
    **_only("--logprobs-mode", "raw_logprobs", "Logprobs are the model's own. Leave the flag out."),
    **_only("--max-logprobs", r"-1|[2-9]\d|\d{3,}", "The limit is fixed. Leave the flag out."),
    **_all("--context-shift", "An answer ends when the context is full. Leave the flag out."),
    **_all("--no-jinja", "The model's Jinja template is always used. Pass --chat-template for another."),
    # Who may do what.
    **_all("--ssl-keyfile --ssl-certfile --ssl-ca-certs --ssl-cert-reqs --ssl-ciphers --enable-ssl-refresh", NO_TLS),
    **_all("--ssl-key-file --ssl-cert-file", NO_TLS),
    **_all("--middleware --uds --root-path --api-prefix --path", USE_PROXY),
    **_only("--allowed-methods --allowed-headers --cors-methods --cors-headers", r'\*|\["\*"\]', USE_PROXY),
    **_all("--tools -ag --agent --tool-server --mcp-servers-config --mcp-servers-json", "Clients run their own tools."),
}
