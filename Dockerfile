# The image for `paceline submit`. PyTorch's wheels bring their own CUDA libraries.
FROM python:3.12-slim-bookworm

# Triton builds its launchers with a C compiler, NCCL reaches InfiniBand through libibverbs,
# and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ ibverbs-providers wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /opt/paceline/
COPY src /opt/paceline/src
RUN pip install --no-cache-dir -c /opt/paceline/constraints.txt \
    "/opt/paceline[datasets,flyte,math,nvml,ray,s3,transformers]" "ray[default]"

ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["paceline", "--help"]
