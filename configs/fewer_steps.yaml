# The winner of docs/matrix-optimizers.md's race: Muon for the blocks' matrices, and AdamW for the rest.
# Rates and momenta are tuned for a short run of the `text` task. A larger model needs lower rates, and a longer
# run usually more momentum.
vars: {lr: 0.012, muon_lr: 0.024}
total_steps: 480
stacks: [{match: blocks, optional: true}]

rules:
  - {match: 'blocks/.*/kernel', learner: matrices}
  - {match: '.*', learner: rest}

learners:
  matrices:
    optimizer:
      name: muon
      beta: 0.7
      consistent_rms: 0.2
      weight_decay: 0.1
      learning_rate: &rate
        name: wsd
        peak_value: ${vars.muon_lr}
        warmup_steps: 5%
        stable_steps: 45%
        decay_steps: 50%
  rest:
    optimizer:
      name: adamw
      learning_rate: {<<: *rate, peak_value: '${vars.lr}'}
      b1: 0.8
      b2: 0.95
      weight_decay: 0.1
      mask: {ndim: 2}

clip_global_norm: 1.0
