# The forced weight normalisation of EDM2 (Karras et al. 2024): each output channel's weights keep the length 1.
# The paper keeps their root mean square at 1 instead, so its rates are sqrt(fan-in) times as large.
vars: {lr: 1e-3}
total_steps: 100000

rules: [{learner: all}]

learners:
  all:
    optimizer:
      name: adam
      b2: 0.99
      learning_rate: {name: rsqrt, peak_value: '${vars.lr}', warmup_steps: 1%, timescale_steps: 10%}

constraints:
  - {match: '.*/kernel', ndim: 2, name: unit_norm, axis: 0, optional: true}
  - {match: '.*/kernel', ndim: 4, name: unit_norm, axis: [0, 1, 2], optional: true}

averages:
  short: {decay: {name: power_ema, width: 0.05}}
  long: {decay: {name: power_ema, width: 0.1}}
