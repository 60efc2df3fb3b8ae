# The winner of docs/matrix-optimizers.md's race: Muon for the blocks' matrices, and AdamW for the rest.
# The rates are tuned for the `text` task. A larger model needs lower ones.
vars: {lr: 8e-3, muon_lr: 0.012}
total_steps: 480
stacks: [{match: blocks, optional: true}]

rules:
  - {match: 'blocks/.*/kernel', learner: matrices}
  - {match: '.*', learner: rest}

learners:
  matrices:
    optimizer:
      name: muon
      consistent_rms: 0.2
      weight_decay: 0.1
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
      b2: 0.95
      weight_decay: 0.1
      mask: {ndim: 2}

clip_global_norm: 1.0
