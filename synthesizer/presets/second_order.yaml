l-bfgs:
  title: Box-constrained L-BFGS
  aliases: [lbfgs]
  cites: ["Szegedy et al. 2013, Intriguing properties of neural networks, arXiv:1312.6199"]
  differs: >-
    It searches over the radius of a ball, not the weight of a penalty, so that it serves every
    norm. Projection and a trusted step length replace L-BFGS-B's line search.
  spec: {imperceptibility: {lp: {norm: l2, eps: min}}}
  blocks:
    optimizer: limited-bfgs

newton-cg:
  title: Newton's method with conjugate gradients
  differs: It is a textbook optimiser, projected and damped, not a published attack.
  spec: {imperceptibility: {lp: {norm: l2, eps: 0.5}}}
  blocks:
    optimizer: newton-cg
    estimator: backprop
