# The runtime and the server, without torch. This image has not been built. See docs/onnx.md#docker.
#
# BASE_IMAGE selects the hardware. It must be based on Debian or Ubuntu.
#   a CPU                     python:3.14-slim
#   an NVIDIA GPU             nvidia/cuda:13.0.2-base-ubuntu24.04
#   a Jetson with JetPack 6   nvcr.io/nvidia/l4t-jetpack:r36.4.0
ARG BASE_IMAGE=python:3.14-slim
FROM ${BASE_IMAGE}

RUN python3 -c "import ensurepip" 2>/dev/null || { \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv \
        && rm -rf /var/lib/apt/lists/*; \
    }

ENV VIRTUAL_ENV=/opt/cil
COPY . /usr/src/cil
WORKDIR /usr/src/cil

# JetPack's TensorRT is a system package, and on its Python 3.10 the system's packages need numpy 1.x.
RUN set -eu; \
    python3 -m venv --system-site-packages "$VIRTUAL_ENV"; \
    install_packages() { "$VIRTUAL_ENV/bin/pip" install --no-cache-dir "$@"; }; \
    install_packages --upgrade pip; \
    cuda_directory="${CUDA_HOME:-/usr/local/cuda}"; \
    if [ -d "$cuda_directory" ]; then \
        cuda_version="$(readlink -f "$cuda_directory" | sed 's/.*cuda-\([0-9]*\).*/\1/')"; \
        install_packages ".[tensorrt,cpu,serve,onnx]" "cuda-bindings==$cuda_version.*" "numpy<2; python_version<'3.11'"; \
        python3 -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('tensorrt'))" \
            || install_packages "tensorrt-cu$cuda_version"; \
    else \
        install_packages ".[cpu,openvino,serve,onnx]"; \
    fi

# Everything that cil writes is under /data: the state, TensorRT's engines, and the server's token.
ENV PATH="$VIRTUAL_ENV/bin:$PATH" CIL_CACHE=/data/.cache XDG_STATE_HOME=/data/.state
RUN install --directory --owner 1000 --group 1000 /data
WORKDIR /data
USER 1000:1000
EXPOSE 8000
ENTRYPOINT ["cil"]
CMD ["serve", "bundle", "--host", "0.0.0.0"]
