# Fine-tuning: the stem and the lower blocks are frozen, and the others learn faster the higher they sit.
vars: {lr: 1e-4, frozen: '(stem|embed|position|blocks/0)/.*'}
total_steps: 1000

rules:
  - {match: '.*/lora/.*', update: none, optional: true}
  - {match: '${vars.frozen}', update: none}
  - {match: '.*', learner: body}

learners:
  body:
    optimizer:
      name: adamw
      learning_rate: {name: warmup_cosine_decay_schedule, init_value: 0, peak_value: '${vars.lr}',
                      warmup_steps: 10%, decay_steps: 100%}
      weight_decay: 0.01
      mask: {match: '.*/kernel'}

lr_scales:
  - {match: 'blocks/(?P<layer>\d+)/.*', layer_decay: 0.8}

clip_global_norm: 1.0

averages:
  ema: {decay: {name: ema_warmup, decay: 0.99}}
