# Facts outside the nine dimensions. The cues are as in options.yaml.

# The first task that matches wins, so the ones that build on others come first.
task:
  tracking: {says: ['trackers?|(?:object|visual) tracking']}
  depth: {says: ['depth (?:estimation|prediction)|stereo matching']}
  optical-flow: {says: ['optical flow (?:estimat\w+|networks?|models?|methods?)']}
  face-recognition: {says: ['(?:face|facial) (?:recognition|verification|id|identification)']}
  segmentation: {says: [segmentation]}
  detection:
    says: ['(?:object|person|pedestrian|vehicle|face) detect(?:ion|ors?)|yolo\w*|faster r ?cnn']
  classification: {says: ['classifiers?|classification|image recognition|imagenet|cifar\w*|mnist']}

norms:
  l0:
    says: ['l0|sparse (?:adversarial )?(?:attacks?|perturbations?)', 'p ?(?:=|in) ?0']
  l1:
    says: ['l1', 'p ?(?:=|in) ?(?:0, ?)?1']
  l2:
    says: ['l2|euclidean (?:norm|distance)', 'p ?(?:=|in) ?(?:[01], ?){0,2}2']
  linf:
    says: ['linf|(?:max|maximum|infinity) norm', 'p ?(?:=|in) ?(?:[012], ?){0,3}inf']
