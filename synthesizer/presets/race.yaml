race:
  title: A race of attacks over images and rival classes
  aliases: [standard]
  default: 18
  blocks: &race
    optimizer: race
    estimator: backprop
    loss: margin

race-quick:
  title: A short race
  aliases: [quick]
  blocks:
    <<: *race
    optimizer: {race: {effort: 40, overtime: 1.2, persistence: 3}}

race-thorough:
  title: A long race
  aliases: [thorough]
  blocks:
    <<: *race
    optimizer: {race: {effort: 5000, overtime: 1, persistence: 40, rivals: 20}}
