# MaxText's `opt_type=muon`, with an EMA: Muon for the layers' kernels and experts, and AdamW for the rest.
extends: maxtext

rules:
  - {match: 'decoder/\w*layers(_\d+)?/.*/(kernel|wi_0|wi_1|wo)', learner: matrices}
  - {learner: rest}

learners:
  matrices:
    optimizer:
      name: muon
      learning_rate: ${vars.rate}
      muon_weight_dimension_numbers:   # the axes of one layer
        - {match: '.*/(query|key|value|wq_b|wkv_b)/kernel', reduction_axis: 0, output_axis: [1, 2], optional: true}
        - {match: '.*/out/kernel', reduction_axis: [0, 1], output_axis: 2, optional: true}
        - {match: '.*/(wi_0|wi_1|wo)', reduction_axis: 1, output_axis: 2, optional: true}   # (experts, in, out)
  rest:
    optimizer: {nesterov: true}   # as in the AdamW inside optax's Muon
