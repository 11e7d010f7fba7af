rays:
  title: Ray searching attack
  cites:
    - "Chen and Gu 2020, RayS: A Ray Searching Method for Hard-label Adversarial Attack, arXiv:2006.12792"
  differs: >-
    Its blocks are squares, it starts from noise or another image, and it shortens a ray in growing
    cuts instead of by bisection.
  default: 61
  needs: [classification, individual, lp]
  spec: &linf {model-knowledge: label-only, imperceptibility: {lp: {norm: linf, eps: min}}}
  blocks: {optimizer: ray-search}

sparse-walk:
  title: A walk along the boundary towards fewer changed values
  differs: Not a published attack.
  default: 62
  needs: [classification, individual]
  spec: {<<: *linf, imperceptibility: {lp: {norm: l0, eps: min}}}
  blocks: {optimizer: sparse-walk}

reweighted-walk:
  title: A reweighted walk along the boundary, towards a smaller L1 norm
  differs: Not a published attack.
  default: 62
  covers: [boundary]
  needs: [classification, individual]
  spec: &l1 {<<: *linf, imperceptibility: {lp: {norm: l1, eps: min}}}
  blocks: {optimizer: reweighted-walk}

corner-walk:
  title: A walk along the boundary, then a corner of the L1 ball
  differs: Not a published attack.
  default: 63
  needs: [classification, individual]
  spec: *l1
  blocks: {optimizer: corner-walk}

cgba:
  title: Curvature-aware geometric black-box attack
  cites: ["Reza et al. 2023, CGBA: Curvature-aware Geometric Black-box Attack, arXiv:2308.03163"]
  differs: >-
    Its probes are smooth noise that gets finer with the queries, not a fixed band of cosines, and
    one bisection on the angle serves all goals.
  default: 63
  needs: [classification, individual, l2]
  spec: &l2 {<<: *linf, imperceptibility: {lp: {norm: l2, eps: min}}}
  blocks: {optimizer: semicircle-walk}

hopskipjump:
  title: HopSkipJump attack
  aliases: [hsja]
  cites:
    - "Chen et al. 2019, HopSkipJumpAttack: A Query-Efficient Decision-Based Attack, arXiv:1904.02144"
  differs: >-
    Its probes are fewer, wider and smooth, so that a coarse bisection is enough. It also runs under
    L1 and L0.
  default: 64
  needs: [classification, individual, lp]
  spec: *l2
  blocks: {optimizer: hop-skip-jump}

boundary:
  title: Boundary attack
  cites:
    - "Brendel et al. 2017, Decision-Based Adversarial Attacks: Reliable Attacks Against Black-Box Machine Learning Models, arXiv:1712.04248"
  differs: >-
    One angle sets both step sizes, the steps are smooth noise, and a step that fails is tried
    again in mirror image.
  default: 65
  needs: [classification, individual]
  spec: *l2
  blocks: {optimizer: boundary-walk}

label-descent:
  title: Descent along gradients that are estimated from labels
  differs: Not a published attack.
  default: 67
  needs: [bounded]
  spec: {model-knowledge: label-only}
  blocks:
    optimizer: {descend: {steps: 300, step: 0.5, anneal: 0.8}}
    estimator: [{momentum: {decay: 0.95}}, label-differences]
