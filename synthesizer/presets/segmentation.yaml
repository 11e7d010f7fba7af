dag:
  title: Dense adversary generation
  cites:
    - "Xie et al. 2017, Adversarial Examples for Semantic Segmentation and Object Detection, arXiv:1703.08603"
  differs: Each pixel moves towards its nearest wrong class, not a random one, and within a ball.
  spec: {task: segmentation}
  blocks:
    optimizer: dense-descent
    estimator: backprop
    loss: hinge

segpgd:
  title: SegPGD
  cites:
    - "Gu et al. 2022, SegPGD: An Effective and Efficient Adversarial Attack for Evaluating and Boosting Segmentation Robustness, arXiv:2207.12391"
  spec: {task: segmentation}
  blocks: &sign-steps
    optimizer: {descend: {steps: 100, step: 0.3333}}
    start: random-start
    estimator: backprop
    loss: scheduled-cross-entropy

cospgd:
  title: CosPGD
  cites:
    - "Agnihotri et al. 2023, CosPGD: an efficient white-box adversarial attack for pixel-wise prediction tasks, arXiv:2302.02213"
  spec: {task: segmentation}
  blocks:
    <<: *sign-steps
    loss: cosine-cross-entropy

sea:
  title: Segmentation ensemble attack
  cites:
    - "Croce et al. 2023, Towards Reliable Evaluation and Fast Training of Robust Semantic Segmentation Models, arXiv:2306.12941"
  differs: >-
    The three radii get equal steps, classes are balanced within each image, and the worst case is
    chosen by pixel accuracy.
  spec: {task: segmentation}
  blocks:
    optimizer:
      cascade:
        optimizers:
          - [{with-loss: {loss: masked-cross-entropy}}, shrinking-ball, auto-descend]
          - [{with-loss: {loss: [class-balanced, masked-cross-entropy]}}, shrinking-ball, auto-descend]
          - [{with-loss: {loss: jensen-shannon}}, shrinking-ball, auto-descend]
    start: warm-start
    estimator: backprop

pixel-count:
  title: Descent on a smooth count of the pixels that are right
  default: 15
  covers: [apgd]
  needs: [segmentation, individual, untargeted, gradients]
  spec: {task: segmentation}
  blocks:
    optimizer:
      cascade:
        optimizers:
          - {latent-adam: {steps: 42, step: 8, inertia: 0.3, overshoot: 1}}
          - rival-sweep
    estimator: backprop
    loss: [{class-balanced: {balance: 0.4}}, soft-miss]

pixel-removal:
  title: Descent that hides some classes, and keeps the other pixels
  default: 15
  needs: [segmentation, individual, dynamic-target, gradients]
  spec: {task: segmentation, specificity: dynamic-target}
  blocks:
    optimizer:
      cascade:
        optimizers:
          - {latent-adam: {steps: 60, step: 0.5, overshoot: 1}}
          - rival-sweep
    target: hide-regions
    estimator: backprop
    loss: hellinger

pixel-target:
  title: Descent towards a label map
  default: 16
  covers: [apgd]
  needs: [segmentation, individual, gradients]
  spec: {task: segmentation, specificity: confusing-target}
  blocks:
    optimizer: {latent-adam: {steps: 60, step: 0.5, overshoot: 1}}
    estimator: backprop
    loss: hellinger
