import os

# Set before JAX and the trainers load. The first five keep them from looking for a cloud.
os.environ.update(
    DECOUPLE_GCLOUD="TRUE",
    JAX_PLATFORMS="cpu",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="disabled",
    XLA_FLAGS="--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0",
    # Without these two, simulated devices can deadlock.
    PJRT_NPROC="32",
    JAX_ENABLE_COMPILATION_CACHE="false",
)
