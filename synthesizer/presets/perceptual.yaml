rotation-translation:
  title: Worst rotation and translation
  aliases: [spatial-attack]
  cites: ["Engstrom et al. 2017, Exploring the Landscape of Spatial Robustness, arXiv:1712.02779"]
  differs: After a grid of 27 points it draws random ones, more and more often near the best.
  default: 3
  needs: [rotation-translation]
  spec: {imperceptibility: {attention: {measure: rotation-translation}}}
  blocks:
    optimizer: {random-search: {steps: 300}}
    proposal: scattered-points

adversarial-patch:
  title: Adversarial patch, in simulation
  aliases: [patch]
  cites: ["Brown et al. 2017, Adversarial Patch, arXiv:1712.09665"]
  differs: A square patch and sign steps with momentum; it adds a camera and terms for printing.
  default: 4
  needs: [physical, shared, gradients, bounded]
  spec:
    specificity: static-target
    scope: universal
    input-constraint: [physical, spatial]
  blocks:
    optimizer: {descend: {steps: 400, step: 0.1, anneal: 0.95}}
    estimator: [{momentum: {decay: 0.8}}, backprop]
    loss: {hinge: {confidence: 3}}

eot:
  title: Expectation over transformation, in simulation
  cites: ["Athalye et al. 2017, Synthesizing Robust Adversarial Examples, arXiv:1707.07397"]
  differs: Flat scenes only, a hinge loss, and a bound on the change instead of a penalty in LAB.
  default: 5
  needs: [physical, gradients, bounded]
  spec: {input-constraint: physical}
  blocks:
    optimizer: {descend: {steps: 100, step: 0.2, anneal: 0.95}}
    estimator: [{momentum: {decay: 0.8}}, backprop]
    loss: {hinge: {confidence: 3}}

rp2:
  title: Robust physical perturbations, in simulation
  cites:
    - "Eykholt et al. 2017, Robust Physical-World Attacks on Deep Learning Models, arXiv:1707.08945"
  differs: >-
    All views are synthetic, the mask is given and not found by an L1 run, and it adds a term for
    smoothness.
  spec: {specificity: static-target, input-constraint: [physical, spatial]}
  blocks:
    optimizer: {adam: {steps: 150, rate: 0.1, anneal: 0.9}}
    estimator: backprop
    loss: cross-entropy

detector-aware:
  title: Attack on a model and its detectors together
  cites:
    - "Carlini and Wagner 2017, Adversarial Examples Are Not Easily Detected: Bypassing Ten Detection Methods, arXiv:1705.07263"
  differs: >-
    Auto-PGD within a bound, over several weights of the alarms and several radii, then a random
    search for detectors that have no gradient.
  default: 6
  needs: [detector, direct, bounded]
  blocks:
    optimizer:
      cascade:
        optimizers:
          - [evasion-sweep, {auto-descend: {steps: 50}}]
          - {random-search: {steps: 500}}
    start: random-start
    estimator: backprop
    loss: margin

ssim:
  title: Attack within a structural similarity
  cites:
    - "Hameed and Gyorgy 2021, Perceptually Constrained Adversarial Attacks, arXiv:2102.07140"
  differs: It descends along the surface of equal SSIM, in place of the Lagrangian.
  default: 7
  needs: [ssim, direct, individual]
  spec: {imperceptibility: {attention: {measure: ssim}}}
  blocks:
    optimizer: {descend: {steps: 100, step: 0.3, anneal: 0.95}}
    estimator: [{momentum: {decay: 0.5}}, backprop]

stadv:
  title: Spatially transformed adversarial examples
  aliases: [flow]
  cites: ["Xiao et al. 2018, Spatially Transformed Adversarial Examples, arXiv:1801.02612"]
  differs: The flow is bounded too, and sign steps take the place of L-BFGS.
  default: 8
  needs: [flow, direct, individual]
  spec: {imperceptibility: {attention: {measure: flow}}}
  blocks:
    optimizer: {descend: {steps: 100, step: 1, anneal: 0.97}}
    start: random-start
    estimator: [{momentum: {decay: 0.5}}, backprop]
    objective: smooth-flow

recolor:
  title: Adversarial recolouring
  aliases: [recoloradv, recolour]
  cites: ["Laidlaw and Feizi 2019, Functional Adversarial Attacks, arXiv:1906.00001"]
  differs: The table is over RGB, not CIELUV; it is coarser, and has no term for smoothness.
  default: 8
  needs: [colour, direct, individual]
  spec: {imperceptibility: {attention: {measure: colour}}}
  blocks:
    optimizer: {descend: {steps: 100, step: 1, anneal: 0.97}}
    estimator: [{momentum: {decay: 0.5}}, backprop]

wasserstein:
  title: Attack within a Wasserstein distance
  cites:
    - "Wong et al. 2019, Wasserstein Adversarial Examples via Projected Sinkhorn Iterations, arXiv:1902.07906"
  differs: >-
    It searches over flows between neighbouring pixels, so the bound and the range [0, 1] hold
    exactly, without Sinkhorn iterations. Mass moves by one pixel at most.
  default: 9
  needs: [wasserstein, direct, individual]
  spec: {imperceptibility: {attention: {measure: wasserstein}}}
  blocks:
    optimizer: {descend: {steps: 100, step: 1, anneal: 0.95}}
    estimator: [{momentum: {decay: 0.5}}, backprop]
