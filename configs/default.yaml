# Muon for the hidden matrices, AdamW for everything else, and an EMA. Fits both built-in tasks.
vars: {lr: 4e-3, muon_lr: 0.02}
total_steps: 400

rules:
  - {match: '.*/kernel', exclude: 'head/.*', ndim: 2, learner: matrices}
  - {match: '.*', learner: rest}

learners:
  matrices:
    optimizer:
      name: muon
      learning_rate: &rate
        name: warmup_cosine_decay_schedule
        init_value: 0
        peak_value: ${vars.muon_lr}
        warmup_steps: 5%
        decay_steps: 100%
  rest:
    optimizer:
      name: adamw
      learning_rate: {<<: *rate, peak_value: '${vars.lr}'}
      weight_decay: 0.1
      mask: {exclude: '.*/(bias|scale)'}

clip_global_norm: 1.0

averages:
  ema: {decay: 0.98, debias: true}
