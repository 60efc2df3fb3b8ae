# TD3 (Fujimoto et al. 2018). On every step, call with only="critic" and then with only="actor".
rules:
  - {match: 'actor/.*', learner: actor}
  - {match: 'critic.*', learner: critic}

learners:
  critic:
    optimizer: {name: adam, learning_rate: 1e-3}
  actor:
    optimizer: {name: adam, learning_rate: 1e-3}
    period: 2             # the delayed policy update

averages:
  target: {decay: 0.995, follows: actor}   # of both networks; moves whenever the actor does
