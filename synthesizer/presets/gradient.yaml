fgsm:
  title: Fast gradient sign method
  aliases: [fgm]
  cites: ["Goodfellow et al. 2014, Explaining and Harnessing Adversarial Examples, arXiv:1412.6572"]
  blocks:
    optimizer: {descend: {steps: 1, step: 1}}
    estimator: backprop

bim:
  title: Basic iterative method
  aliases: [i-fgsm]
  cites: ["Kurakin et al. 2016, Adversarial examples in the physical world, arXiv:1607.02533"]
  blocks:
    optimizer: {descend: {steps: 10, step: 0.25}}
    estimator: backprop

pgd:
  title: Projected gradient descent
  cites:
    - "Madry et al. 2017, Towards Deep Learning Models Resistant to Adversarial Attacks, arXiv:1706.06083"
  blocks:
    optimizer: {descend: {steps: 40, step: 0.25}}
    start: random-start
    estimator: backprop

mi-fgsm:
  title: Momentum iterative method
  aliases: [mim]
  cites: ["Dong et al. 2017, Boosting Adversarial Attacks with Momentum, arXiv:1710.06081"]
  differs: Steps of eps / 4, not eps / steps, so that a value can cross the ball.
  blocks:
    optimizer: {descend: {steps: 10, step: 0.25}}
    estimator: [momentum, backprop]

apgd:
  title: Auto-PGD
  aliases: [auto-pgd, apgd-ce]
  cites:
    - "Croce and Hein 2020, Reliable evaluation of adversarial robustness with an ensemble of diverse parameter-free attacks, arXiv:2003.01690"
  differs: Under L1 it steps towards the best corner of the ball and the box.
  default: 35
  blocks:
    optimizer: auto-descend
    start: random-start
    estimator: backprop

cw-l2:
  title: Carlini and Wagner's attack
  aliases: [cw, carlini-wagner]
  cites:
    - "Carlini and Wagner 2016, Towards Evaluating the Robustness of Neural Networks, arXiv:1608.04644"
  differs: It projects onto the box instead of changing variables, and anneals the learning rate.
  spec: {imperceptibility: {lp: {norm: l2, eps: min}}}
  blocks:
    optimizer: [penalty-search, {adam: {steps: 100, rate: 0.03, anneal: 0.999}}]
    objective: {penalised: {power: 2}}
    loss: hinge
    estimator: backprop

penalty:
  title: Adam on the loss plus a fixed multiple of the distance
  default: 13
  needs: [fixed-penalty, individual]
  spec: {imperceptibility: {lp: {norm: l2, penalty: 0.1}}}
  blocks:
    optimizer: {adam: {steps: 200, anneal: 0.99}}
    keeper: keep-smallest
