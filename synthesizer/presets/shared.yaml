metzen-static:
  title: Universal attack towards one label map
  cites: &metzen
    - "Metzen et al. 2017, Universal Adversarial Perturbations Against Semantic Image Segmentation, arXiv:1704.05712"
  differs: A bounded loss, Adam on a latent point, and mirrored and shifted scenes.
  default: 12
  needs: [shared, segmentation, gradients]
  spec:
    task: segmentation
    specificity: static-target
    scope: universal
    imperceptibility: {lp: {norm: linf, eps: 10/255}}
    data-knowledge: training-data
  blocks: &street
    optimizer: {latent-adam: {steps: 3200, step: 0.2, overshoot: 1.3}}
    estimator: balanced-backprop
    loss: hellinger
    feed: [{jittered: {jitter: 0.15}}, {minibatches: {minibatch: 1}}]

metzen-dynamic:
  title: Universal removal of classes from a segmentation
  cites: *metzen
  differs: &pooled >-
    A bounded loss, Adam on a latent point, mirrored and shifted scenes, and images drawn by how
    much of the class they show.
  default: 10
  needs: [shared, segmentation, gradients, dynamic-target]
  spec:
    task: segmentation
    specificity: dynamic-target
    scope: universal
    imperceptibility: {lp: {norm: linf, eps: 10/255}}
    data-knowledge: training-data
  blocks:
    <<: *street
    optimizer: {latent-adam: {steps: 1000}}
    space: strips
    feed: [jittered, pooled]

confusion:
  title: Universal enlargement of classes in a segmentation
  cites:
    - "Assion et al. 2019, The Attack Generator: A Systematic Approach Towards Constructing Adversarial Attacks, arXiv:1906.07077"
  differs: *pooled
  default: 11
  needs: [shared, segmentation, gradients, confusing-target]
  spec:
    task: segmentation
    specificity: confusing-target
    scope: universal
    imperceptibility: {lp: {norm: linf, eps: 10/255}}
    data-knowledge: training-data
  blocks:
    <<: *street
    optimizer: {latent-adam: {steps: 1000, step: 0.3}}
    space: tiled
    feed: [jittered, {pooled: {emphasis: 0.2}}]

universal:
  title: Universal perturbation by Adam on a bounded loss
  default: 14
  needs: [shared, gradients]
  spec: {scope: universal}
  blocks:
    optimizer: {latent-adam: {steps: 400}}
    estimator: balanced-backprop
    loss: hellinger

uap:
  title: Universal adversarial perturbation
  cites:
    - "Moosavi-Dezfooli et al. 2016, Universal adversarial perturbations, arXiv:1610.08401"
  differs: Each visit to an image takes one DeepFool step, towards its nearest class by score.
  spec:
    scope: universal
    imperceptibility: {lp: {norm: linf, eps: 10/255}}
    data-knowledge: training-data
  blocks:
    optimizer: accumulate
    estimator: backprop
    loss: hinge
    feed: {minibatches: {minibatch: 1}}

gd-uap:
  title: Data-free universal perturbation
  cites:
    - "Mopuri et al. 2018, Generalizable Data-free Objective for Crafting Universal Adversarial Perturbations, arXiv:1801.08092"
  differs: Smooth random images as the prior, and an annealed step in place of rescaling.
  spec:
    scope: universal
    imperceptibility: {lp: {norm: linf, eps: 10/255}}
    data-basis: no-data
  blocks:
    optimizer: {latent-adam: {steps: 200}}
    start: random-start
    estimator: backprop
    objective: overfired
    feed: {synthetic: {minibatch: 1}}
