# The upper 10 of 30 scanned layers, on bfloat16 weights with int8 moments.
total_steps: 30
stacks: [{match: layers}]

rules:
  - {match: 'layers/2\d/.*|norm/.*', learner: upper}
  - {update: none}

learners:
  upper:
    state_dtype: int8
    optimizer:
      name: adamw
      weight_decay: 0
      learning_rate: {name: warmup_cosine_decay_schedule, init_value: 0, peak_value: 5e-4, warmup_steps: 10%, decay_steps: 100%}

clip_global_norm: 1.0

averages:
  ema: {decay: 0.8, debias: true}
