"""`lookup check`."""

import sys

from lookup import EngineOptions
from lookup_server.cli import options
from lookup_server.cli.console import show_progress

_SEQUENCES = 2  # as many as the check runs, which keeps the KV pool small


def check(
    model: options.Model = None,
    revision: options.Revision = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
    kv_cache_dtype: options.KvCacheDtype = "auto",
    runner: options.Runner = "auto",
    threads: options.Threads = None,
    tensor_parallel_size: options.TensorParallelSize = 1,
    draft_model: options.DraftModel = None,
    no_drafter: options.NoDrafter = False,
) -> None:
    """Compare a runner with transformers on this device, and time its steps."""
    from lookup.engine.builder import open_drafter, open_model
    from lookup.runners.validation.check import DrafterCheck, check_runner
    from lookup.spec_decode.trained.profile import time_pass

    chosen = EngineOptions(
        device=device.lower(),
        revision=revision,
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        runner=runner,
        threads=threads,
        tensor_parallel_size=tensor_parallel_size,
        max_num_seqs=_SEQUENCES,
        draft_model=draft_model,
        use_drafter=not no_drafter,
    )
    with show_progress() as progress:
        checkpoint, runner_options = open_model(model, chosen, progress)
        files = open_drafter(checkpoint, chosen, progress)
        drafter = DrafterCheck(files, time_pass) if files else None
        found = check_runner(chosen.runner, checkpoint, runner_options, progress, drafter, tensor_parallel_size)

    ours, theirs = (str(each).removeprefix("torch.") for each in (found.dtype, found.reference_dtype))
    result = found.comparison
    place = f"{tensor_parallel_size} ranks from {found.device}" if tensor_parallel_size > 1 else found.device
    print(f"{found.model}: the {found.runner} runner on {place}, in {found.quantization or ours}\n")
    print("tokens   step ms   x one token")
    for size, seconds in found.step_seconds.items():
        print(f"{size:6} {seconds * 1e3:9.2f} {seconds / found.step_seconds[1]:13.2f}")
    if timed := found.drafter:
        cost = f"{timed.pass_seconds * 1e3:.2f} ms, {timed.pass_seconds / found.step_seconds[1]:.2f} x one token"
        print(f"\nThe drafter is {timed.name} ({timed.kind}): a pass takes {cost}.")
    print(f"\nAgainst transformers in {theirs}, at {result.nodes} tokens:")
    print(f"  the same likeliest token at {result.same_choice}")
    spared = f"but for {result.spared} tokens, " if result.spared else ""
    print(f"  {spared}the logits differ by at most {result.error:.2g} of their spread; {result.tolerance:g} is allowed")
    if not result.passed:
        remedy = "a wider --dtype" if found.runner == "transformers" else "--runner transformers"
        if tensor_parallel_size > 1:
            remedy = "another --tensor-parallel-size"
        sys.exit(f"lookup: The {found.runner} runner does not match transformers here. Serve with {remedy}.")
    print("OK")
