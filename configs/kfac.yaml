# learners train kfac --task digits
# K-FAC ahead of SGD for the Conv and Dense layers. It cannot serve norms, so those go to Adam.
vars: {lr: 0.03}
total_steps: 220
steps_per_epoch: 22

rules:
  - {match: 'norm_.*', learner: norms}
  - {match: '.*', learner: layers}

learners:
  layers:
    kfac:
      damping: {name: multi_step, init_value: 0.03, factor: 0.5, milestones: [4 epochs, 8 epochs]}
      # Curvature changes more slowly as training settles.
      inverse_period: {name: multi_step, init_value: 5, factor: 2, milestones: [1 epoch, 4 epochs]}
    optimizer:
      name: sgd
      learning_rate: {name: cosine_decay_schedule, init_value: '${vars.lr}', decay_steps: 100%}
      momentum: 0.9
  norms:
    optimizer: {name: adam, learning_rate: 1e-3}
