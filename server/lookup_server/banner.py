"""What the server prints once it is ready."""

import json
import shlex
import socket
from typing import Any

from lookup.pooling.base import Task
from lookup_server.api.service import Models, PoolerService, Service

_EXAMPLES: dict[Task, tuple[str, dict[str, Any]]] = {
    "generate": ("chat/completions", {"messages": [{"role": "user", "content": "Say hello."}]}),
    "embed": ("embeddings", {"input": "Hello."}),
    "rerank": ("rerank", {"query": "What is a cat?", "documents": ["A cat is an animal.", "Paris is a city."]}),
}


def banner(models: Models, listener: socket.socket, needs_key: bool) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    services = models.services
    lines = ["", f"Serving {', '.join(service.model_name for service in services)} at {url}/v1", ""]
    for service in services:
        facts = _generator_facts(service) if isinstance(service, Service) else _pooler_facts(service)
        rows = [f"  {name:<12} {value}" for name, value in facts.items()]
        lines += rows if len(services) == 1 else [service.model_name, *rows, ""]
    lines += [f"  metrics      {url}/metrics", ""]
    key = ' -H "Authorization: Bearer $LOOKUP_API_KEY"' if needs_key else ""
    for task, (route, fields) in _EXAMPLES.items():
        if able := [service for service in services if service.task == task]:
            body = shlex.quote(json.dumps({"model": able[0].model_name, **fields}))
            lines.append(f"curl {url}/v1/{route}{key} -H 'Content-Type: application/json' -d {body}")
    return "\n".join([*lines, ""])


def _generator_facts(service: Service) -> dict[str, str]:
    status = service.engine.status()
    states = f" and {status.states:,} recurrent states" if status.states else ""
    facts = {
        "device": status.device,
        "runner": f"{status.runner}, {status.dtype} weights",
        "KV capacity": f"{status.kv_slots:,} tokens{states} ({status.kv_bytes / 2**30:.1f} GiB)",
        "context": f"{status.max_model_len:,} tokens",
        "speculation": status.speculation,
        "drafter": f"{status.drafter} ({status.drafter_kind})" if status.drafter else "none",
    }
    if status.sees_images:
        facts["input"] = "text and images"
    if status.adapters:
        facts["adapters"] = ", ".join(status.adapters)
    return facts


def _pooler_facts(service: PoolerService) -> dict[str, str]:
    status = service.pooler.status()
    return {
        "task": f"{status.task}, {status.dimensions:,} dimensions" if status.dimensions else status.task,
        "device": status.device,
        "runner": f"{status.runner}, {status.dtype} weights",
        "context": f"{status.max_model_len:,} tokens",
    }
