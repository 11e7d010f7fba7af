metzen-dynamic:
  title: Universal removal of classes from a segmentation
  cites:
    - "Metzen et al. 2017, Universal Adversarial Perturbations Against Semantic Image Segmentation, arXiv:1704.05712"
  spec:
    task: segmentation
    specificity: dynamic-target
    scope: universal
    imperceptibility: {lp: {norm: linf, eps: 10/255}}
    data-knowledge: training-data
  blocks:
    optimizer: {descend: {steps: 200, step: 0.25, anneal: 0.95}}
    estimator: [{momentum: {decay: 0.9}}, backprop]
    feed: {minibatches: {minibatch: 2}}
