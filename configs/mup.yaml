# Adam's rates under muP (Yang et al. 2022): tune `lr` at `base_width`, then set `width`. The model has to scale its
# own initial weights and logits.
vars: {base_width: 256, width: 256, ratio: '${vars.width} / ${vars.base_width}'}
inputs: {lr: 4e-3}
total_steps: 1000

stacks: [{match: blocks, optional: true}]
rules: [{learner: all}]

learners:
  all:
    optimizer:
      name: adam
      b2: 0.95
      learning_rate:
        input: lr
        times: {name: wsd, peak_value: 1, warmup_steps: 2%, stable_steps: 78%, decay_steps: 20%}
    independent_decay: {match: '.*/kernel', rate: 1e-4}   # the same at every rate and width

lr_scales:
  - {match: '(blocks/.*|head)/kernel', scale: '1 / ${vars.ratio}'}

clip_global_norm: 1.0
