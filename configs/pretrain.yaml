# Pre-training a transformer: Muon for the blocks' matrices, AdamW for embeddings, head, norms and biases.
vars: {lr: 1e-3}
total_steps: 20000

stacks: [{match: 'decoder/\w*layers', axis: 1, optional: true}]   # MaxText's scanned layers

rules:
  - {match: 'blocks/.*/kernel|decoder/\w*layers(_\d+)?/.*/(kernel|wi_0|wi_1|wo)', learner: matrices}
  - {match: '.*', learner: rest}

learners:
  matrices:
    optimizer:
      name: muon
      consistent_rms: 0.2     # updates as large as AdamW's, so both share one rate
      weight_decay: 0.1
      muon_weight_dimension_numbers:   # for MaxText's attention, and its experts of shape (experts, in, out)
        - {match: 'decoder/.*/(query|key|value|wq_b|wkv_b)/kernel', reduction_axis: 0, output_axis: [1, 2], optional: true}
        - {match: 'decoder/.*/out/kernel', reduction_axis: [0, 1], output_axis: 2, optional: true}
        - {match: 'decoder/.*/(wi_0|wi_1|wo)', reduction_axis: 1, output_axis: 2, optional: true}
      learning_rate: &rate    # warm up, hold, then fall to zero
        name: join_schedules
        schedules:
          - {name: warmup_constant_schedule, init_value: 0, peak_value: '${vars.lr}', warmup_steps: 2%}
          - {name: linear_schedule, init_value: '${vars.lr}', end_value: 0, transition_steps: 20%}
        boundaries: [80%]
  rest:
    optimizer: {name: adamw, learning_rate: *rate, b2: 0.95, weight_decay: 0.1, mask: {ndim: 2}}

clip_global_norm: 1.0
skip: {spike: true}

averages:
  ema: {decay: {name: power_ema, width: 0.05}, period: 10}
