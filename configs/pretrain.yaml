# Pre-training a transformer: Muon for the blocks' matrices, AdamW for embeddings, head, norms and biases.
vars: {lr: 1e-3}
total_steps: 20000

rules:
  - {match: 'blocks/.*/kernel', learner: matrices}
  - {match: '.*', learner: rest}

learners:
  matrices:
    optimizer:
      name: muon
      consistent_rms: 0.2     # updates as large as AdamW's, so both share one rate
      weight_decay: 0.1
      learning_rate: &rate    # warm up, hold, then fall to zero
        name: join_schedules
        schedules:
          - {name: warmup_constant_schedule, init_value: 0, peak_value: '${vars.lr}', warmup_steps: 2%}
          - {name: linear_schedule, init_value: '${vars.lr}', end_value: 0, transition_steps: 20%}
        boundaries: [80%]
  rest:
    optimizer: {name: adamw, learning_rate: *rate, b2: 0.95, weight_decay: 0.1, mask: {ndim: 2}}

clip_global_norm: 1.0
skip: {spike: true}

averages:
  ema: {decay: {name: power_ema, width: 0.05}, period: 10}
