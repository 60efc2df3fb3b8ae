# Consistency models, as in openai/consistency_models_cifar10: RAdam at a constant rate, with no clip.
vars: {weight_decay: 0}

rules:
  - {match: '.*', learner: model}

learners:
  model:
    optimizer:
      - {name: scale_by_radam}
      - {name: add_decayed_weights, weight_decay: '${vars.weight_decay}'}
      - {name: scale_by_learning_rate, learning_rate: 2e-4}

averages:
  ema: {decay: 0.9999}    # to sample from
  target: {decay: 0.99}   # for the loss: eval_variables(..., average="target")
