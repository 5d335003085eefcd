# Targets: gpu (the default), cpu and router. See docs/deploy.md.

# Any Debian or Ubuntu image with Python 3.11 to 3.14, its venv module and, for a GPU, its headers.
ARG BASE_IMAGE=python:3.11.14-slim-bookworm

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
RUN python3 -m venv /opt/venv \
    && groupadd --gid 10001 lookup \
    && useradd --uid 10001 --gid lookup --home-dir /cache --no-create-home lookup \
    && install --directory --owner lookup --group lookup /cache
COPY constraints.txt /opt/

FROM base AS router
RUN pip install --constraint /opt/constraints.txt smg
COPY deploy/router.sh /opt/
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["sh", "/opt/router.sh", "--host", "0.0.0.0", "--port", "8000"]

FROM base AS wheel
COPY pyproject.toml README.md /src/
COPY lookup /src/lookup
COPY server /src/server
RUN pip wheel --no-deps --wheel-dir /wheel /src

# Torch, then the other libraries, then the project: a change of source rebuilds only the last, small layers.
FROM base AS libraries
# `corpus build` asks git which files of a checkout are ignored.
RUN apt-get update && apt-get install --yes --no-install-recommends git && rm -r /var/lib/apt/lists/*
ARG TORCH_INDEX_URL=
RUN pip install --constraint /opt/constraints.txt ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} torch
COPY pyproject.toml /opt/
RUN python -c "import tomllib; print(*tomllib.load(open('/opt/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    | pip install --constraint /opt/constraints.txt --requirement /dev/stdin
ENV LOOKUP_HOST=0.0.0.0 XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
VOLUME /cache
EXPOSE 8000
# The start period allows for the first download. It ends as soon as a check passes.
HEALTHCHECK --start-period=30m --interval=10s --timeout=5s --retries=3 CMD ["python", "-c", \
    "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.getenv('LOOKUP_PORT') or 8000)); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["lookup"]

FROM libraries AS cpu
ENV LOOKUP_DEVICE=cpu
COPY --from=wheel /wheel /opt/wheel
RUN pip install --no-deps /opt/wheel/*.whl
USER 10001:10001
CMD ["serve"]

FROM libraries AS gpu
# Triton builds its launchers at run time, with a C compiler and Python's headers. CUDA's libraries come with torch.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/* \
    && ls "$(python -c "import sysconfig; print(sysconfig.get_path('include'))")/Python.h"
# Not `auto`, so that a container without its GPU fails instead of serving slowly.
ENV LOOKUP_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
COPY --from=wheel /wheel /opt/wheel
RUN pip install --no-deps /opt/wheel/*.whl
USER 10001:10001
CMD ["serve"]
