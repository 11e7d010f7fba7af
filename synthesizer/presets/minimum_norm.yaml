rival-hopping:
  title: Smallest perturbation, by a race among rival classes
  differs: It is our own composition, not a published attack.
  default: 32
  covers: [boundary-hopping, apgd]
  needs: [gradients, unbounded]
  spec: &smallest-l2 {imperceptibility: {lp: {norm: l2, eps: min}}}
  blocks:
    optimizer: rival-hopping
    <<: &on-the-boundary {loss: leaky-margin, keeper: keep-smallest-or-closest}

boundary-hopping:
  title: Smallest perturbation, for any goal, task and scope
  differs: It is our own composition, not a published attack.
  default: 33
  covers: [apgd]
  needs: [gradients, unbounded]
  spec: *smallest-l2
  blocks:
    optimizer: boundary-hopping
    <<: *on-the-boundary

sparse-rival-hopping:
  title: Fewest changes, by a race among rival classes
  differs: It is our own composition, not a published attack.
  default: 30
  covers: [sparse-hopping, rival-hopping, boundary-hopping, apgd]
  needs: [gradients, l0]
  spec: &smallest-l0 {imperceptibility: {lp: {norm: l0, eps: min}}}
  blocks:
    optimizer: {rival-hopping: &long-steps {step: 4, decay: 0.8}}
    <<: *on-the-boundary

sparse-hopping:
  title: Fewest changes, for any goal
  differs: It is our own composition, not a published attack.
  default: 31
  needs: [gradients, l0, classification, individual]
  spec: *smallest-l0
  blocks:
    optimizer: {boundary-hopping: *long-steps}
    <<: *on-the-boundary

deepfool:
  title: DeepFool
  cites:
    - "Moosavi-Dezfooli et al. 2015, DeepFool: a simple and accurate method to fool deep neural networks, arXiv:1511.04599"
  differs: >-
    Each step respects the box, and after the first takes the gradients of two rival classes, not
    of all. It ends with a search back along the ray. It also takes a target.
  spec: *smallest-l2
  blocks:
    optimizer: deepfool
    <<: *on-the-boundary

ddn:
  title: Decoupled direction and norm
  cites:
    - "Rony et al. 2018, Decoupling Direction and Norm for Efficient Gradient-Based L2 Adversarial Attacks and Defenses, arXiv:1811.09600"
  differs: The change of the radius is annealed too, and results are not rounded to 8 bits.
  spec: *smallest-l2
  blocks:
    optimizer: decoupled-norm
    keeper: keep-smallest-or-closest

fmn:
  title: Fast minimum-norm attack
  cites:
    - "Pintor et al. 2021, Fast Minimum-norm Adversarial Attacks through Adaptive Norm Constraints, arXiv:2102.12827"
  differs: >-
    Steps are the steepest in the norm and scale with the radius, so that one setting serves all
    four norms. It projects onto ball and box together.
  spec: *smallest-l2
  blocks:
    optimizer: adaptive-norm
    <<: *on-the-boundary

fab:
  title: Fast adaptive boundary attack
  cites:
    - "Croce and Hein 2019, Minimally distorted Adversarial Examples with a Fast Adaptive Boundary Attack, arXiv:1907.02044"
  differs: >-
    After the first step it takes the gradients of two rival classes, not of all. The backward step
    fades out, in place of a final search.
  spec: *smallest-l2
  blocks:
    optimizer: adaptive-boundary
    <<: *on-the-boundary

sigma-zero:
  title: Sigma-zero
  cites:
    - "Cinà et al. 2024, Sigma-zero: Gradient-based Optimization of L0-norm Adversarial Examples, arXiv:2402.01879"
  differs: It also takes a target, and can count whole pixels.
  spec: *smallest-l0
  blocks:
    optimizer: sigma-zero
    <<: *on-the-boundary

ead:
  title: Elastic-net attack
  aliases: [elastic-net]
  cites:
    - "Chen et al. 2017, EAD: Elastic-Net Attacks to Deep Neural Networks via Adversarial Examples, arXiv:1709.04114"
  differs: >-
    The shrinkage decays with the step, momentum skips values that were shrunk to zero, and the
    point that is scored is the one whose gradient is taken.
  spec: {imperceptibility: {lp: {norm: l1, eps: min}}}
  blocks:
    optimizer: [penalty-search, elastic-net]
    loss: hinge
    keeper: keep-smallest-or-closest

sparse-pgd:
  title: Sparse projected gradient descent
  aliases: [spgd]
  cites:
    - "Zhong et al. 2024, Towards Efficient Training and Evaluation of Robust Models against L0 Bounded Adversarial Perturbations, arXiv:2405.05075"
  differs: Only the variant with the unprojected gradient, for 300 steps.
  spec: {imperceptibility: {lp: {norm: l0, eps: 10}}}
  blocks:
    optimizer: sparse-descend
