square:
  title: Square attack
  cites:
    - "Andriushchenko et al. 2019, Square Attack: a query-efficient black-box adversarial attack via random search, arXiv:1912.00049"
  differs: It minimises the margin for every goal, and under L1 and L2 projects onto ball and box together.
  default: 50
  spec: {model-knowledge: output-transparent}
  blocks:
    optimizer: random-search
    loss: margin
