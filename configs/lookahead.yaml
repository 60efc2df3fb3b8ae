# Lookahead around SGD with a stepped rate, and SWA over the last quarter.
total_steps: 660
steps_per_epoch: 22

rules:
  - {match: '.*', learner: model}

learners:
  model:
    optimizer:
      name: sgd
      learning_rate: {name: multi_step, init_value: 0.05, factor: 0.2, milestones: [15 epochs, 25 epochs]}
      momentum: 0.9
    lookahead: {period: 5, step_size: 0.5}   # eval_variables gives the slow weights

averages:
  swa: {decay: {name: uniform_average}, start_step: 75%, period: 1 epoch}
