transfer:
  title: Transfer with momentum, diverse inputs and a logit loss
  differs: Not a published attack.
  default: 1
  needs: [transfer, bounded, lp]
  spec: &surrogate {model-knowledge: full-black-box, model-basis: surrogate-model}
  blocks:
    optimizer: {descend: {steps: 100, step: 0.25}}
    estimator: [momentum, diverse-inputs, backprop]
    loss: transferable-score

di-fgsm:
  title: Diverse inputs method
  aliases: [dim, m-di2-fgsm]
  cites:
    - "Xie et al. 2018, Improving Transferability of Adversarial Examples with Input Diversity, arXiv:1803.06978"
  differs: The variant with momentum. Steps of eps / 4, and each image is shrunk within its own frame.
  spec: *surrogate
  blocks:
    optimizer: &descent {descend: {steps: 10, step: 0.25}}
    estimator: [momentum, diverse-inputs, backprop]
    loss: cross-entropy

ti-fgsm:
  title: Translation-invariant method
  aliases: [tim, ti-dim]
  cites:
    - "Dong et al. 2019, Evading Defenses to Transferable Adversarial Examples by Translation-Invariant Attacks, arXiv:1904.02884"
  differs: The variant with momentum and diverse inputs. Steps of eps / 4, and a narrower kernel.
  spec: *surrogate
  blocks:
    optimizer: *descent
    estimator: [momentum, smoothed, diverse-inputs, backprop]
    loss: cross-entropy

si-ni-fgsm:
  title: Scale-invariant Nesterov method
  cites:
    - "Lin et al. 2019, Nesterov Accelerated Gradient and Scale Invariance for Adversarial Attacks, arXiv:1908.06281"
  differs: Steps of eps / 4, and the point ahead stays in [0, 1].
  spec: *surrogate
  blocks:
    optimizer: *descent
    estimator: [momentum, look-ahead, scale-copies, backprop]
    loss: cross-entropy

vmi-fgsm:
  title: Variance-tuned momentum method
  cites:
    - "Wang and He 2021, Enhancing the Transferability of Adversarial Attacks through Variance Tuning, arXiv:2103.15571"
  differs: Steps of eps / 4, and 5 neighbours, not 20, which stay in [0, 1].
  spec: *surrogate
  blocks:
    optimizer: *descent
    estimator: [momentum, variance-tuned, backprop]
    loss: cross-entropy
