# Diffusion training, with the settings of openai/consistency_models_cifar10: warm up, then hold the rate.
rules:
  - {match: '.*', learner: model}

learners:
  model:
    optimizer:
      name: adamw
      learning_rate: {name: linear_schedule, init_value: 0, end_value: 2e-4, transition_steps: 5000}
      weight_decay: 0

clip_global_norm: 1.0

averages:
  ema: {decay: 0.9999}
