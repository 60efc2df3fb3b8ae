# Distilling a diffusion model, as in openai/consistency_models_cifar10: the rate falls linearly to zero.
extends: diffusion.yaml

learners:
  model:
    optimizer:
      learning_rate: {init_value: 5e-5, end_value: 0, transition_steps: 50000}
