# learners train digits --task digits
# AdamW for the kernels, SGD for the biases and norms, and an EMA.
vars: {lr: 3e-3}
total_steps: 600

rules:
  - {match: '.*/kernel', learner: kernels}
  - {match: '.*', learner: rest}

learners:
  kernels:
    optimizer:
      name: adamw
      learning_rate: {name: cosine_decay_schedule, init_value: '${vars.lr}', decay_steps: 100%}
      weight_decay: 0.05
  rest:
    optimizer: {name: sgd, learning_rate: 0.03, momentum: 0.9}

averages:
  ema: {decay: 0.98, debias: true}
