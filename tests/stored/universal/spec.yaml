task: classification
specificity: untargeted
scope: universal
imperceptibility:
  lp:
    eps: 0.1
    norm: linf
model-knowledge: white-box
data-knowledge: surrogate-data
input-constraint: digital
model-basis: victim-model
data-basis: surrogate-data
optimization: first-order
passes: 20
