linear-probe-prior:
  title: A linear model from cosine probes and a surrogate, then Square
  differs: Not a published attack.
  default: 40
  covers: [linear-probe, linear-probe-only, square]
  needs: [scores, prior, bounded]
  spec: &prior {model-knowledge: output-transparent, model-basis: [victim-model, surrogate-model]}
  blocks: &bounded
    optimizer:
      cascade:
        optimizers:
          - linearise
          - {random-search: {steps: 1000, proposal: resumed}}
          - random-search
    loss: soft-margin

linear-probe:
  title: A linear model from cosine probes, then Square
  differs: Not a published attack.
  default: 41
  covers: [linear-probe-only, square]
  needs: [scores, bounded]
  spec: &scores {model-knowledge: output-transparent}
  blocks: *bounded

linear-probe-min:
  title: The nearest boundary of a probed linear model, then Square
  differs: Not a published attack.
  default: 42
  covers: [linear-probe-only]
  needs: [scores, unbounded]
  spec: {<<: *scores, imperceptibility: {lp: {norm: l2, eps: min}}}
  blocks:
    optimizer:
      cascade:
        optimizers: [linearise, [keep-shrinking, {random-search: {proposal: resumed}}]]
    loss: soft-margin

linear-probe-only:
  title: A linear model from cosine probes
  differs: Not a published attack.
  default: 43
  needs: [scores]
  spec: *scores
  blocks:
    optimizer: {linearise: {portion: 1}}
    loss: soft-margin

transfer-search:
  title: Random search from an attack on the surrogate
  differs: Not a published attack.
  default: 44
  needs: [scores, prior]
  spec: *prior
  blocks:
    optimizer: random-search
    proposal: transferred
    loss: soft-margin

sparse-rs:
  title: Sparse random search
  cites:
    - "Croce et al. 2020, Sparse-RS: a versatile framework for query-efficient sparse black-box adversarial attacks, arXiv:2006.12834"
  differs: The L0 attack only, with its schedule fitted to the budget. It also counts single values.
  default: 48
  needs: [scores, l0]
  spec: {<<: *scores, imperceptibility: {lp: {norm: l0, eps: 10, unit: pixel}}}
  blocks: &search
    optimizer: random-search
    loss: soft-margin

square:
  title: Square attack
  cites:
    - "Andriushchenko et al. 2019, Square Attack: a query-efficient black-box adversarial attack via random search, arXiv:1912.00049"
  differs: >-
    Under L1 and L2 it adds a bump, mostly with one peak, and projects onto ball and box together,
    instead of emptying a second square.
  default: 50
  needs: [scores, lp]
  spec: *scores
  blocks: *search

random-search:
  title: Random search, for any distance and space
  differs: Not a published attack.
  default: 52
  needs: [scores]
  spec: *scores
  blocks: {<<: *search, proposal: nudges}

p-rgf:
  title: Prior-guided random gradient-free method
  cites:
    - "Cheng et al. 2019, Improving Black-box Adversarial Attacks with a Transfer-based Prior, arXiv:1906.06919"
  differs: The surrogate's gradient is a probe of its own with a fixed weight, and steps have momentum.
  default: 54
  needs: [scores, prior]
  spec: *prior
  blocks:
    optimizer: {descend: {steps: 100, step: 0.5, anneal: 0.8}}
    estimator: [{momentum: {decay: 0.95}}, guided-differences]

nes:
  title: Natural evolution strategies
  cites:
    - "Ilyas et al. 2018, Black-box Adversarial Attacks with Limited Queries and Information, arXiv:1804.08598"
  differs: Each step crosses the whole ball, along a long memory of estimates of a margin's gradient.
  default: 55
  needs: [scores]
  spec: *scores
  blocks:
    optimizer: {descend: {steps: 100, step: 2}}
    estimator: [{momentum: {decay: 0.98}}, {gaussian-differences: {pairs: 24}}]
    loss: soft-margin

spsa:
  title: Simultaneous perturbation stochastic approximation
  cites:
    - "Uesato et al. 2018, Adversarial Risk and the Dangers of Evaluating Against Weak Attacks, arXiv:1802.05666"
  differs: Fewer probes for each step, and a higher learning rate.
  spec: *scores
  blocks:
    optimizer: {adam: {steps: 50, rate: 0.08}}
    estimator: {sign-differences: {pairs: 49, probe: 0.01}}
    loss: margin

zoo:
  title: Zeroth-order optimisation
  cites:
    - "Chen et al. 2017, ZOO: Zeroth Order Optimization based Black-box Attacks to Deep Neural Networks without Training Substitute Models, arXiv:1708.03999"
  differs: >-
    It projects onto a ball instead of paying a penalty, steps along the sum of all slopes so far,
    and has no importance sampling or resizing.
  spec: {<<: *scores, imperceptibility: {lp: {norm: l2}}}
  blocks:
    optimizer: {descend: {steps: 100, step: 1}}
    estimator: [{momentum: {decay: 0.99}}, coordinate-differences]

simba:
  title: Simple black-box attack
  aliases: [simba-dct]
  cites: ["Guo et al. 2019, Simple Black-box Adversarial Attacks, arXiv:1905.07121"]
  differs: It takes the waves from coarse to fine, and projects each step onto the ball.
  spec: {<<: *scores, imperceptibility: {lp: {norm: l2}}}
  blocks: {<<: *search, proposal: {wave-steps: {step: 0.1}}}

one-pixel:
  title: One-pixel attack
  cites: ["Su et al. 2017, One pixel attack for fooling deep neural networks, arXiv:1710.08864"]
  differs: The first colours are corners of the colour cube, and the population shrinks to the budget.
  spec: {<<: *scores, imperceptibility: {lp: {norm: l0, eps: 1, unit: pixel}}}
  blocks:
    optimizer: differential-evolution
    loss: soft-margin

genattack:
  title: GenAttack
  cites:
    - "Alzantot et al. 2018, GenAttack: Practical Black-box Attacks with Gradient-Free Optimization, arXiv:1805.11090"
  differs: >-
    Parents are chosen by rank, each child replaces the weakest member at once, and a mutation is
    the proposal that suits the distance, such as a square.
  spec: *scores
  blocks:
    optimizer: genetic-search
    loss: soft-margin
