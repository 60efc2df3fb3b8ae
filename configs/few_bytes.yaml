# AdamW in six bytes a parameter: bfloat16 weights and gradients, int8 moments, and no master weights.
# Create the model's parameters in bfloat16. With float32 ones it takes ten bytes.
vars: {lr: 4e-3}
total_steps: 400

stacks: [{match: blocks, optional: true}]
rules: [{learner: all}]

learners:
  all:
    optimizer:
      name: adamw
      learning_rate: {name: warmup_cosine_decay_schedule, init_value: 0, peak_value: '${vars.lr}',
                      warmup_steps: 5%, decay_steps: 100%}
      weight_decay: 0.1
      mask: {ndim: 2}
    state_dtype: int8

clip_global_norm: 1.0
