# MaxText's own AdamW, with an EMA. examples/in_maxtext.py puts MaxText's schedule in the place of `rate`.
# MaxText clips the gradients before they get here.
vars: {rate: 3e-5}

stacks: [{match: 'decoder/\w*layers', axis: 1, optional: true}]   # its `param_scan_axis`

rules:
  - {learner: rest}

learners:
  rest:
    optimizer: {name: adamw, learning_rate: '${vars.rate}', b2: 0.95, weight_decay: 0.1}

averages:
  ema: {decay: {name: ema_warmup, decay: 0.999}}
