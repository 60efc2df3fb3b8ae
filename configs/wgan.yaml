# Wasserstein GAN (Arjovsky et al. 2017). Call `step` with only="critic" five times, then once with only="generator".
vars: {lr: 5e-5, bound: 0.01}

rules:
  - {match: 'generator/.*', learner: generator}
  - {match: 'critic/.*', learner: critic}

learners:
  generator: &rmsprop
    optimizer: {name: rmsprop, learning_rate: '${vars.lr}'}
  critic: *rmsprop

constraints:
  - {match: 'critic/.*', name: clip, min: '0 - ${vars.bound}', max: '${vars.bound}'}
