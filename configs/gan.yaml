# A GAN with one loss for each side: call with only="discriminator" and then with only="generator".
rules:
  - {match: 'generator/.*', learner: generator}
  - {match: 'discriminator/.*', learner: discriminator}

learners:
  generator:
    optimizer: {name: adam, learning_rate: 1e-4, b1: 0, b2: 0.99}
  discriminator:
    optimizer: {name: adam, learning_rate: 4e-4, b1: 0, b2: 0.99}

averages:
  ema: {match: 'generator/.*', decay: 0.999, start_step: 1000, before_start: copy}
