multistart:
  title: Short descents, spent on the images and rival classes that are nearest to a break
  default: 18
  covers: [apgd]
  blocks: &multistart
    optimizer: race
    estimator: backprop
    loss: margin

# A race fits every threat model. These blocks are its first lane wherever `multistart` is the default.
race:
  title: A race of all attacks that the threat model allows
  aliases: [standard]
  blocks: *multistart

race-quick:
  title: A short race
  aliases: [quick]
  blocks:
    <<: *multistart
    optimizer: {race: {effort: 40, overtime: 1.2, persistence: 3}}

race-thorough:
  title: A long race
  aliases: [thorough]
  blocks:
    <<: *multistart
    optimizer: {race: {effort: 5000, overtime: 1, persistence: 40, rivals: 20}}
