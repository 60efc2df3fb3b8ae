# LoRA: only the adapters train. The base model gets no gradient, no optimizer state and no average.
vars: {lr: 5e-4}
total_steps: 1000

rules:
  - {match: '(.*[/_])?lora_[ab]', learner: adapters}   # NNX's `lora_a`, or qwix's `w_lora_a`
  - {match: '.*', update: none, optional: true}

learners:
  adapters:
    optimizer:
      name: adam
      learning_rate: {name: warmup_cosine_decay_schedule, init_value: 0, peak_value: '${vars.lr}',
                      warmup_steps: 10%, decay_steps: 100%}

lr_scales:
  - {match: '(.*[/_])?lora_b', scale: 4}   # B starts at zero, and gains from a higher rate

clip_global_norm: 1.0
