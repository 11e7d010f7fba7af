task: classification
specificity: untargeted
scope: individual
imperceptibility:
  lp:
    eps: 0.01
    norm: linf
model-knowledge: white-box
data-knowledge: surrogate-data
input-constraint: digital
model-basis: victim-model
data-basis: surrogate-data
optimization: first-order
